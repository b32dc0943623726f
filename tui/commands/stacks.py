"""Print where every rank of a running job stands, with equal stacks folded and the odd rank first.

The job needs nothing of dmon's, and is never paused. docs/stacks.md has the rules.
"""

import argparse
import json

from dmon.actions import stacks
from dmon.errors import InputError
from dmon.stacks.shown import ANSWER_S
from tui.commands._arguments import add_json, add_pid, add_query, positive, query_of, require_pid_alone
from tui.text.escapes import warn
from tui.text.stacks import report_text

EXAMPLES = """
  dmon stacks train.log    # the processes that write this log
  dmon stacks --job 48211  # every node of a Slurm job
  dmon stacks --pid 31337  # a process and its descendants
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser, several=False)
    add_pid(parser)
    limit = f"how long a node may take to answer (default: {ANSWER_S:g})"
    parser.add_argument("--timeout", metavar="S", type=positive, default=ANSWER_S, help=limit)
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    require_pid_alone(options)
    if options.paths == "-":
        raise InputError("Standard input leads to no process. Pass the log's path, --job ID or --pid PID.")
    if options.timeout < stacks.SHORTEST_S:
        raise InputError(
            f"--timeout must be at least {stacks.SHORTEST_S:g}, since each rank is watched for a while."
        )
    notices: list[str] = []
    try:
        if options.pid is None:
            report = stacks.of_query(query_of(options), options.timeout, notices)
        else:
            report = stacks.of_pid(options.pid, options.timeout)
    finally:
        for notice in notices:
            warn(notice)
    print(json.dumps(stacks.stacks_json(report)) if options.json else report_text(report))
