"""List your queued, running and recently ended Slurm jobs, each with what its log says, trouble first."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from dmon.actions import status
from dmon.catalog import Query, read_metric, read_options
from dmon.errors import InputError
from dmon.jobs import RECENT_DAYS, SlurmSource
from tui.commands._arguments import add_ascii, add_json, add_reading, positive
from tui.commands._job_rows import print_rows, read_rows
from tui.process import can_draw_screen
from tui.progress import ProgressLine
from tui.screen.terminal import open_screen
from tui.text.escapes import warn
from tui.text.jobs import TROUBLE, JobRow

EXAMPLES = """
  dmon jobs                 enter opens a job's run, and escape leads back
  dmon jobs --days 7        also those that ended up to a week ago
  dmon jobs --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    days = f"list the jobs that ended up to this many days ago (default: {RECENT_DAYS:g})"
    parser.add_argument("--days", metavar="N", type=positive, default=RECENT_DAYS, help=days)
    add_json(parser)
    add_reading(parser)
    add_ascii(parser)


def run(options: argparse.Namespace) -> int:
    return show(options, days=options.days, as_json=options.json)


def show(
    options: argparse.Namespace, or_folder: bool = False, days: float = RECENT_DAYS, as_json: bool = False
) -> int:
    """With `or_folder`, the runs under the working folder stand in where there are no jobs."""
    parsing, metric = read_options((), options.pattern), options.metric and read_metric((), options.metric)
    query = Query(
        (), hang_after=options.hang_after, options=parsing, metric=metric or None, progress=ProgressLine()
    )
    source = SlurmSource(query, days, or_folder)
    if can_draw_screen() and not as_json:
        return open_screen(source.query, jobs=source)
    rows = read_rows(source, as_json)
    if not rows and (or_folder or source.is_unanswered):
        found = " This folder holds no runs. Pass a log's path, or try `dmon demo`." * or_folder
        raise InputError(" ".join(source.notices if or_folder else source.notices[:1]) + found)
    if as_json:
        listed = [each for row in rows for each in _reports(row)]
        print(json.dumps(status.strict({"v": status.VERSION, "jobs": listed}), allow_nan=False))
    else:
        print_rows(rows, source.title)
    for notice in source.notices:
        warn(notice)
    return 0


def _reports(row: JobRow) -> Iterator[dict[str, Any]]:
    """One for each task that the row stands for."""
    job = row.job
    assert job
    ids = [f"{job.array}_{index}" for indices in job.task_ranges for index in indices]
    for job_id in ids or [job.id]:
        yield {
            "job_id": job_id,
            "name": job.name,
            "slurm_state": job.state,
            "reason": job.reason,
            "submitted": job.submitted,
            "started": job.started,
            "ended": job.ended,
            "time_left_s": row.left_s,
            "log": row.log,
            "trouble": row.severity if row.severity in TROUBLE else None,
            "verdict": row.verdict,
            "run": row.report,
        }
