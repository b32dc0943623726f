"""Print one rank's output, or all ranks' with the lines that they share folded into one."""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from dmon import catalog, words
from dmon.catalog import Query, RunFiles
from dmon.errors import InputError
from dmon.output import Follower, OutputFile, OutputLine, fold, output_files, split_rank
from tui.commands._arguments import add_lines, add_query, query_of, whole_number
from tui.text.escapes import plain, warn

EXAMPLES = """
  dmon tail logs/gpt-48211               all ranks, folded
  dmon tail logs/gpt-48211 --rank 5 -f   follow one rank
  dmon tail slurm-48211.out -n 50
"""
# Ranks print the same line a moment apart, so lines are gathered for this long before they are folded.
FOLLOW_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser, several=False)
    parser.add_argument("--rank", metavar="N", type=whole_number, help="only this rank's lines")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing what is added")
    add_lines(parser, 1000, "start this many lines before each file's end")


def run(options: argparse.Namespace) -> None:
    query = query_of(options, live=options.follow)
    if query.job and catalog.names_array(query, catalog.find(query).runs):
        # Not at the top, since only an array needs the list of jobs.
        from tui.commands._job_rows import worst_task

        task, task_id, array = worst_task(query)
        warn(f"Showing {f'task {task_id} of ' if task else ''}{array}. --job picks another task.")
        query = task or query
    # A job's other sources hold no output.
    query = replace(query, joins=not query.job)
    follower = Follower(options.rank, options.lines, whole_lines=options.follow)
    shown = _latest_run(query, options.follow)
    printed = _print(shown, follower, options.rank)
    if not (printed or options.follow or options.lines == 0):
        whose = "" if options.rank is None else f" of rank {options.rank}"
        raise InputError(f"{shown.path} holds no printed output{whose}.")
    while options.follow:
        is_last = query.input_ended.wait(FOLLOW_S)
        found = catalog.find(query)
        # The harness's files replace a job's output file once they appear, and a folder can vanish briefly.
        shown = (found.runs[0] if query.job and found.runs else found.successor_of(shown)) or shown
        _print(shown, follower, options.rank)
        if is_last:
            break


def _latest_run(query: Query, follow: bool) -> RunFiles:
    """The most recently active run."""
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
    return found.runs[0]


def _of_rank(files: Sequence[OutputFile], rank: int | None) -> list[OutputFile]:
    """The rank's own files, or else those that the ranks share."""
    own = [file for file in files if rank in (None, file.rank)]
    return own or [file for file in files if file.rank is None]


def _print(run: RunFiles, follower: Follower, rank: int | None) -> bool:
    """Print the run's lines that have not been printed. Returns whether there were any."""
    tails = follower.read(_of_rank(output_files(run), rank))
    if rank is not None or (len(tails) == 1 and tails[0][0] is not None):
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
