"""Read the logs once, print how each run stands, and exit."""

import argparse
import json
import sys
from typing import Any

from dmon import catalog
from dmon.actions import status
from dmon.catalog import Query
from tui import arguments, tables
from tui.status_text import status_lines
from tui.text import plain

EXAMPLES = """
  dmon status logs/                  a line for each run, or one run in full
  dmon status slurm-48211.out --json
  dmon status logs/ --run gpt --at 1200
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_query(parser)
    parser.add_argument("--json", action="store_true", help="print JSON; docs/commands.md has the fields")
    parser.add_argument(
        "--at", metavar="STEP", type=arguments.step_number, help="the run as it stood at this step"
    )


def run(options: argparse.Namespace) -> int:
    print_status(arguments.query_of(options), options.json, options.at)
    return 0


def print_status(
    query: Query,
    as_json: bool = False,
    at: int | None = None,
    ascii_only: bool = False,
    replayed: bool = False,
) -> None:
    if ascii_only:
        sys.stdout.reconfigure(encoding="ascii", errors="replace")  # type: ignore[union-attr]
    job = query.slurm_job
    if job and job.active and not catalog.has_run(query):
        said = job.summary + ("" if job.queued else " It has printed no training lines yet.")
        print(json.dumps(status.document([status.queued_report(job)])) if as_json else plain(said))
        return
    notices: list[str] = []
    # Only what is printed is kept of each run, so a sweep takes the memory of its largest run.
    found: list[tuple[float, Any, tables.RunLine]] = []
    for run, snapshot, moment in status.read_status(query, at, replayed, notices):
        whole = status.run_report(run, snapshot, moment) if as_json else status_lines(snapshot)
        found.append((run.last_write, whole, tables.RunLine.of(snapshot)))
    found.sort(key=lambda each: -each[0])
    if as_json:
        print_json([whole for _, whole, _ in found])
    elif len(found) == 1:
        print("\n".join(found[0][1]))
    else:
        lines = [line for _, _, line in found]
        print("\n".join(tables.as_lines(tables.run_columns(lines), lines)))
        print(f"\n{len(lines):,} runs, the most recently active first. --run NAME shows one in full.")
    for notice in notices:
        print(f"dmon: {plain(notice)}", file=sys.stderr)


def print_json(runs: list[dict[str, Any]]) -> None:
    print(json.dumps(status.document(runs), allow_nan=False))
