"""Stop the job that writes a run: with scancel under Slurm, or else with SIGTERM to its local launcher."""

import argparse
import sys
import time

from dmon import catalog
from dmon.actions.stop import find_target
from dmon.errors import InputError
from tui.commands._arguments import add_query, query_of
from tui.text.escapes import plain
from tui.text.summary import progress

EXAMPLES = """
  dmon stop logs/gpt-48211
  dmon stop logs/ --job 48211 --yes
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser, several=False)
    parser.add_argument("--yes", action="store_true", help="do not ask for confirmation")


def run(options: argparse.Namespace) -> None:
    query = query_of(options)
    opened = catalog.read_one_run(query)
    snapshot = opened.snapshot(time.time())
    target = find_target(opened.run, snapshot, query)
    print(plain(f"{snapshot.name}: {snapshot.state}, {progress(snapshot)}."))
    if not options.yes:
        print(f"About to {target.action}. Go ahead? [y/N] ", end="", flush=True)
        if not (answer := sys.stdin and sys.stdin.readline()):
            print()
            raise InputError("Nobody answered, so nothing was stopped. Pass --yes to skip the question.")
        if answer.strip().lower() not in ("y", "yes"):
            print("Nothing was stopped.")
            return
    target.end()
    print("The job was told to stop. It may take a moment to save and exit.")
