"""Print one rank's output, or all ranks' with the lines that they share folded into one."""

import argparse
import contextlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from dmon import catalog, words
from dmon.catalog import Query
from dmon.errors import InputError
from dmon.output import FilePane, OutputFile, OutputLine, fold, output_files, split_rank
from tui.commands._arguments import add_lines, add_query, query_of, whole_number
from tui.text.escapes import plain, warn

EXAMPLES = """
  dmon tail logs/gpt-48211               all ranks, folded
  dmon tail logs/gpt-48211 --rank 5 -f   follow one rank
  dmon tail slurm-48211.out -n 50
"""
# Ranks print the same line a moment apart, so lines are gathered for this long before they are folded.
FOLLOW_S = 1.0
# A file that gains more lines than this at once is printed over several rounds, which bounds the memory.
MAX_NEW_LINES = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser, several=False)
    parser.add_argument("--rank", metavar="N", type=whole_number, help="only this rank's lines")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing what is added")
    add_lines(parser, 1000, "start this many lines before each file's end")


def run(options: argparse.Namespace) -> None:
    query = query_of(options, live=options.follow)
    positions: dict[Path, tuple[int, int]] = {}
    path, files = _latest_run(query, options.follow)
    printed = _print(_of_rank(files, options.rank), positions, options.lines, options)
    if not (printed or options.follow or options.lines == 0):
        whose = "" if options.rank is None else f" of rank {options.rank}"
        raise InputError(f"{path} holds no printed output{whose}.")
    while options.follow:
        is_last = query.input_ended.wait(FOLLOW_S)
        runs = catalog.find(query).runs
        # A folder can vanish briefly, and the harness's files replace a job's output file once they appear.
        if same := next((run for run in runs if run.path == path or query.job), None):
            _print(_of_rank(output_files(same), options.rank), positions, MAX_NEW_LINES, options)
        if is_last:
            break


def _latest_run(query: Query, follow: bool) -> tuple[Path, tuple[OutputFile, ...]]:
    """The path and the output files of the most recently active run."""
    found = catalog.find(query)
    if not found.runs and follow:
        job = query.slurm_job
        warn(f"{job.summary} Waiting for its log." if job else f"Waiting for a log in {query.where}.")
        while not (found := catalog.find(query)).runs:
            time.sleep(FOLLOW_S)
    if not found.runs:
        catalog.require_paths(query)
        raise InputError(catalog.nothing_found(query, found))
    if len(found.runs) > 1:
        warn(f"Showing {found.runs[0].name}, the most recently active. --run NAME picks another.")
    return found.runs[0].path, output_files(found.runs[0])


def _of_rank(files: Sequence[OutputFile], rank: int | None) -> list[OutputFile]:
    """The rank's own files, or else those that the ranks share."""
    own = [file for file in files if rank in (None, file.rank)]
    return own or [file for file in files if file.rank is None]


def _print(
    files: list[OutputFile], positions: dict[Path, tuple[int, int]], limit: int, options: argparse.Namespace
) -> bool:
    """Print each file's lines after its position, or else its last `limit`. Returns whether it printed."""
    tails = []
    for file in files:
        with contextlib.suppress(OSError):
            inode = file.path.stat().st_ino
            pane = FilePane(file, options.rank if file.rank is None else None, whole_lines=options.follow)
            if file.path not in positions:
                lines, end = pane.before(pane.end, limit), pane.end
            else:
                # A file that was truncated or replaced is printed from its start.
                old_inode, position = positions[file.path]
                lines = pane.after(position if old_inode == inode and position <= pane.end else 0, limit)
                end = lines[-1].end if len(lines) == limit else pane.end
            positions[file.path] = (inode, end)
            tails.append((file.rank, [line.text for line in lines]))
    if options.rank is not None or (len(files) == 1 and files[0].rank is not None):
        texts = [text for _, lines in tails for text in lines]
    else:
        texts = list(map(_labelled, fold(tails)))
    sys.stdout.writelines(plain(text) + "\n" for text in texts)
    sys.stdout.flush()
    return bool(texts)


def _labelled(line: OutputLine) -> str:
    """A line that names its own rank needs no label."""
    if not line.ranks or line.ranks == (split_rank(line.text)[0],):
        return line.text
    return f"[{words.ranks_phrase(line.ranks)}] {line.text}"
