"""Print where a step's time goes: its phases, the top source lines, and how a slow rank differs.

The profile comes from the observer's log. Any other job is sampled for a few seconds, and is never paused.
docs/profile.md has the rules.
"""

import argparse
import json
import shutil

from dmon.actions import profile
from dmon.errors import InputError
from tui.commands._arguments import add_json, add_pid, add_query, query_of, require_pid_alone, whole_number
from tui.text.escapes import plain, warn
from tui.text.profile import report

EXAMPLES = """
  dmon profile logs/                       # the latest run
  dmon profile --steps 2000-3000 --rank 5  # a part of it
  dmon profile --job 48211                 # every node of a Slurm job
  dmon profile --pid 31337 --seconds 30    # sample a process and its descendants
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser, several=False)
    add_pid(parser)
    parser.add_argument("--rank", metavar="N", type=whole_number, help="only this rank")
    parser.add_argument("--steps", metavar="FIRST-LAST", type=_steps, help="only these steps of a log")
    seconds = f"how long to sample a job whose log has no profile (default: {profile.SAMPLE_S})"
    parser.add_argument("--seconds", metavar="S", type=whole_number, default=profile.SAMPLE_S, help=seconds)
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    require_pid_alone(options)
    if not 1 <= options.seconds <= profile.LONGEST_S:
        raise InputError(f"--seconds must be from 1 to {profile.LONGEST_S}.")
    wanted = profile.Wanted(options.steps, options.rank, options.seconds)
    notices: list[str] = []
    try:
        if options.pid is None:
            found = profile.of_query(query_of(options), wanted, notices)
        else:
            found = profile.of_pid(options.pid, wanted)
    finally:
        for notice in notices:
            warn(notice)
    if options.json:
        print(json.dumps(profile.profile_json(found)))
    else:
        lines = report(found, shutil.get_terminal_size().columns) if found.ranks else map(plain, found.notes)
        print("\n".join(lines))


def _steps(text: str) -> tuple[int, int]:
    first, dash, last = text.partition("-")
    if not (first and dash and last) or whole_number(first) > whole_number(last):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range of steps, such as 100-200")
    return whole_number(first), whole_number(last)
