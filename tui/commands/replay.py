"""Play a run back on the screen. Without a terminal, print its status."""

import argparse

from dmon import catalog
from dmon.catalog import Query
from dmon.live import ReplayOptions
from tui.commands._arguments import add_ascii, add_query, positive, query_of, whole_number
from tui.commands.status import print_status
from tui.process import can_draw_screen
from tui.screen.terminal import open_screen

EXAMPLES = """
  dmon replay logs/gpt-48211
  dmon replay slurm-48211.out --speed 100
  dmon replay logs/gpt-48211 --at 1200     open paused at that step
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser, several=False)
    add_playback(parser)


def add_playback(parser: argparse.ArgumentParser) -> None:
    speed = "a multiple of real time (default: fast enough to end within a minute)"
    parser.add_argument("--speed", metavar="X", type=positive, help=speed)
    parser.add_argument("--at", metavar="STEP", type=whole_number, help="open paused at this step")
    add_ascii(parser)


def run(options: argparse.Namespace) -> int:
    return play(query_of(options), options)


def play(query: Query, options: argparse.Namespace, label: str = "") -> int:
    """`label` says what kind of run this is, for one that is not the user's own."""
    if not can_draw_screen():
        print_status(query, options.at, replayed=True)
        if label:
            print(f"\nA recorded run, on {label}.")
        return 0
    if query.job and catalog.names_array(query, catalog.find(query).runs):
        # Not at the top, where it would delay every replay's first frame.
        from tui.commands._job_rows import worst_task

        task, task_id, label = worst_task(query)
        if task and catalog.has_run(task):
            query, label = task, f"task {task_id} of {label}"
    if not catalog.has_run(query):
        next(catalog.read_runs(query))  # Raises the refusal that says why there is no run.
    return open_screen(query, ReplayOptions(options.speed, options.at), label)
