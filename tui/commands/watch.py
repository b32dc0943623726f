"""Watch a distributed PyTorch job through its logs. Without a terminal, print its status."""

import argparse
import os

from dmon.catalog import DEFAULT_PATH
from tui.commands._arguments import add_ascii, add_query, query_of
from tui.commands.status import print_status
from tui.process import can_draw_screen
from tui.screen.terminal import open_screen

EXAMPLES = """
  dmon                             follow ./logs; where there is none, list all your jobs
  dmon logs/                       follow the most recently active run in a folder
  dmon slurm-48211.out             follow whatever a job prints
  dmon --job 48211                 find a Slurm job's log, and wait while it is queued
  dmon logs/a logs/b               overlay two runs in the charts
  kubectl logs -f POD | dmon -     follow standard input
  dmon demo hang                   see what a hang looks like
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser)
    add_ascii(parser)
    parser.add_argument("--version", action="store_true", help="print dmon's version and exit")


def run(options: argparse.Namespace) -> int:
    if options.version:
        from importlib.metadata import version

        print(f"dmon {version('dmon')}")
    elif not (options.paths or options.job or options.run or os.path.lexists(DEFAULT_PATH)):
        # Not at the top, where it would delay a run's first frame.
        from tui.commands import jobs

        return jobs.show(options, or_folder=True)
    elif can_draw_screen():
        return open_screen(query_of(options, live=True))
    else:
        print_status(query_of(options))
    return 0
