"""Show a file's format, and how its first lines are parsed. Without a path, list the formats."""

import argparse
import textwrap
from collections.abc import Iterator

from dmon.actions.formats import ExplainedLine, FileExplanation, explain, format_names
from tui.commands._arguments import add_lines, add_query, query_of
from tui.text.escapes import plain

EXAMPLES = """
  dmon formats slurm-48211.out
  dmon formats train.log --pattern 'it (?P<step>\\d+) J=(?P<loss>\\S+)'
"""
MAX_FILES = 12
_TEXT_WIDTH = 200
_GENERAL = {"text": "text (the general reader)", "pattern": "your pattern"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser)
    add_lines(parser, 5, "lines to show of each file")


def run(options: argparse.Namespace) -> None:
    if not options.paths:
        print(textwrap.fill(f"Named text formats: {', '.join(format_names())}."))
        print("Files: the harness's logs, TensorBoard events, CSV, JSON lines, trainer_state.json.")
        print("Other text goes to the general reader. `dmon formats PATH` shows how a file is read.")
        return
    explanations, files = explain(query_of(options), MAX_FILES, max(options.lines, 1))
    print("\n\n".join("\n".join(map(plain, _describe_file(each))) for each in explanations))
    if files > MAX_FILES:
        print(f"\n{files - MAX_FILES:,} more files are not shown. Name one to see it.")


def _describe_file(file: FileExplanation) -> Iterator[str]:
    yield f"{file.path}" + (f" (run {file.run})" if file.run != file.path.name else "")
    if file.format:
        yield f"  format: {_GENERAL.get(file.format, file.format)}; the x axis counts {file.step_unit}s"
    yield from (f"  It {remark.rstrip('.')}." for remark in file.remarks)
    if not file.format and (file.unread or not file.remarks):
        yield "  It has no training lines. Try --pattern; see docs/formats.md."
    for number, text in file.unread:
        yield f"  {number:>6}  {text[:_TEXT_WIDTH]}"
    shown = None
    for line in file.lines:
        if line.number != shown:
            yield f"  {line.number:>6}  {line.text[:_TEXT_WIDTH]}" if line.number else ""
            shown = line.number
        yield f"          -> {_describe_line(line, file.step_unit)}"


def _describe_line(line: ExplainedLine, unit: str) -> str:
    rank = "" if line.rank is None else f"rank {line.rank}, "
    values = ", ".join(f"{name}={value:g}" for name, value in line.values.items())
    return f"{rank}{unit} {line.step:.0f}: {values}"
