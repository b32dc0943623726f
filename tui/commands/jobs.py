"""List your queued, running and recently ended Slurm jobs, each with what its log says, trouble first."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dmon import words
from dmon.actions import status
from dmon.catalog import Query, read_metric, read_options
from dmon.errors import InputError
from dmon.jobs import RECENT_DAYS, JobList, JobReading, SlurmSource, Source
from tui.commands._arguments import add_ascii, add_json, add_reading, positive
from tui.process import can_draw_screen
from tui.screen.terminal import open_screen
from tui.text import job_table, jobs
from tui.text.escapes import plain, warn
from tui.text.jobs import TROUBLE, JobRow
from tui.text.styles import SEVERITY_SYMBOLS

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
    query = Query((), hang_after=options.hang_after, options=parsing, metric=metric or None)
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
        print_table(jobs.with_arrays_folded(rows), source.title)
    for notice in source.notices:
        warn(notice)
    return 0


def read_rows(source: Source, with_reports: bool = False) -> list[JobRow]:
    def summarize(reading: JobReading) -> JobRow:
        row, run, snapshot = jobs.job_row(reading), reading.run, reading.snapshot
        return (
            replace(row, report=status.run_report(run, snapshot))
            if with_reports and run and snapshot
            else row
        )

    return jobs.in_order(filter(jobs.is_worth_listing, JobList(source, summarize).read_all().rows or ()))


def print_table(rows: Sequence[JobRow], title: str, all_tasks: bool = False) -> None:
    """An array's row is followed by its tasks that are in trouble."""
    if not rows:
        print(plain(f"There are no {title}."))
        return
    shown = [
        (each, ("┊" if each is not row else " ") + SEVERITY_SYMBOLS[each.severity][0])
        for row in rows
        for each in (row, *(task for task in row.tasks if all_tasks or task.severity in TROUBLE))
    ]
    print("\n".join(job_table.printed([row for row, _ in shown], [symbol for _, symbol in shown])))
    every = [each for row in rows for each in row.tasks or [row]]
    how = "--job ID" if all(row.job or row.key == row.job_id for row in every) else "PATH"
    print(
        plain(
            f"\n{words.sentence(title)}: {jobs.state_counts(every)}. `dmon status {how}` shows one in full."
        )
    )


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
