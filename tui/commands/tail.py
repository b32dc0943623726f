"""Print one rank's output, or all ranks' with the lines that they share folded into one."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from dmon import catalog, words
from dmon.catalog import Query
from dmon.errors import Refusal
from dmon.output.file_pane import FilePane
from dmon.output.files import OutputFile, output_files
from dmon.output.folded_pane import fold
from tui import arguments
from tui.text import plain

EXAMPLES = """
  dmon tail logs/gpt-48211               all ranks, folded
  dmon tail logs/gpt-48211 --rank 5 -f   follow one rank
  dmon tail slurm-48211.out -n 50
"""
# Ranks print the same line a moment apart, so lines are gathered for this long before they are folded.
FOLLOW_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_query(parser, several=False)
    parser.add_argument("--rank", metavar="N", type=arguments.step_number, help="only this rank's lines")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing what is added")
    parser.add_argument(
        "-n",
        "--lines",
        metavar="N",
        type=arguments.step_number,
        default=1000,
        help="start this many lines before each file's end (default: 1000)",
    )


def run(options: argparse.Namespace) -> int:
    query = arguments.query_of(options, live=options.follow)
    catalog.require_paths(query)
    path, files = _newest(query, None)
    if not (_of_rank(files, options.rank) or options.follow):
        whose = "" if options.rank is None else f" of rank {options.rank}"
        raise Refusal(f"{path} holds no printed output{whose}.")
    positions: dict[Path, int] = {}
    _print(_of_rank(files, options.rank), positions, options.lines, options)
    while options.follow:
        time.sleep(FOLLOW_S)
        with contextlib.suppress(Refusal):  # A folder can be gone for a moment.
            _print(_of_rank(_newest(query, path)[1], options.rank), positions, sys.maxsize, options)
    return 0


def _newest(query: Query, path: Path | None) -> tuple[Path, tuple[OutputFile, ...]]:
    """The run with this path, or else the most recently active one."""
    found = catalog.find(query)
    if not (run := next((run for run in found.runs if path in (None, run.path)), None)):
        raise Refusal(catalog.nothing_found(query, found))
    if path is None and len(found.runs) > 1:
        print(
            plain(f"dmon: showing {run.name}, the most recently active. --run NAME picks another."),
            file=sys.stderr,
        )
    return run.path, output_files(run)


def _of_rank(files: Iterable[OutputFile], rank: int | None) -> list[OutputFile]:
    files = list(files)
    return [file for file in files if rank in (None, file.rank)] or [
        file for file in files if file.rank is None
    ]


def _print(
    files: list[OutputFile], positions: dict[Path, int], most: int, options: argparse.Namespace
) -> None:
    """The lines that each file has gained since its position, or its last `most` where it has none."""
    tails = []
    for file in files:
        with contextlib.suppress(OSError):
            pane = FilePane(file, options.rank if file.rank is None else None, whole_lines=options.follow)
            position = positions.get(file.path)
            lines = (
                pane.before(pane.end, most)
                if position is None
                else pane.after(position * (position <= pane.end), most)
            )
            positions[file.path] = pane.end
            tails.append((file.rank, [line.text for line in lines]))
    if options.rank is not None:
        texts = [text for _, lines in tails for text in lines]
    else:
        texts = [
            f"[{words.ranks_phrase(line.ranks)}] {line.text}" if line.ranks else line.text
            for line in fold(tails)
        ]
    sys.stdout.writelines(plain(text) + "\n" for text in texts)
    sys.stdout.flush()
