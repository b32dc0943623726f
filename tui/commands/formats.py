"""Show which format claimed a file, and how its first lines were read. Without a path, list the formats."""

import argparse
import textwrap
from collections.abc import Iterator

from dmon.actions.formats import ExplainedLine, FileExplanation, explain, format_names
from tui import arguments
from tui.text import plain

EXAMPLES = """
  dmon formats slurm-48211.out
  dmon formats train.log --pattern 'it (?P<step>\\d+) J=(?P<loss>\\S+)'
"""
MAX_FILES = 12
_TEXT_WIDTH = 200
_GENERAL = {"text": "text (the general reader)", "pattern": "your pattern"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_query(parser)
    parser.add_argument(
        "-n",
        "--lines",
        metavar="N",
        type=arguments.step_number,
        default=5,
        help="lines to show of each file (default: 5)",
    )


def run(options: argparse.Namespace) -> int:
    if not options.paths:
        print(textwrap.fill(f"Named text formats: {', '.join(format_names())}."))
        print("Files: the harness's logs, TensorBoard events, CSV, JSON lines, trainer_state.json.")
        print("Other text goes to the general reader. `dmon formats PATH` shows how a file is read.")
        return 0
    explanations, files = explain(arguments.query_of(options), MAX_FILES, max(options.lines, 1))
    print("\n\n".join("\n".join(map(plain, _account(each))) for each in explanations))
    if files > MAX_FILES:
        print(f"\n{files - MAX_FILES:,} more files are not shown. Name one to see it.")
    return 0


def _account(file: FileExplanation) -> Iterator[str]:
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
        yield f"          -> {_reading(line, file.step_unit)}"


def _reading(line: ExplainedLine, unit: str) -> str:
    rank = "" if line.rank is None else f"rank {line.rank}, "
    return f"{rank}{unit} {line.step:.0f}: " + ", ".join(
        f"{name}={value:g}" for name, value in line.values.items()
    )
