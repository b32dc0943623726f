"""Reads a list of jobs once, and prints it."""

from collections.abc import Sequence
from dataclasses import replace

from dmon import words
from dmon.actions import status
from dmon.catalog import Query
from dmon.jobs import ArraySource, JobList, JobReading, Source
from tui.text import job_table, jobs
from tui.text.escapes import plain
from tui.text.job_verdicts import job_row
from tui.text.jobs import JobRow


def read_rows(source: Source, with_reports: bool = False) -> list[JobRow]:
    """Trouble first."""

    def summarize(reading: JobReading) -> JobRow:
        row, run, snapshot = job_row(reading), reading.run, reading.snapshot
        if with_reports and run and snapshot:
            return replace(row, report=status.run_report(run, snapshot))
        return row

    return jobs.in_order(filter(jobs.is_worth_listing, JobList(source, summarize).read_all().rows or ()))


def worst_task(query: Query) -> tuple[Query | None, str | None, str]:
    """For a command that shows one run: an array's first task in trouble, its id, and all tasks' states."""
    rows = read_rows(ArraySource(query))
    task, task_id = next(((row.query, row.job_id) for row in rows if row.log and row.query), (None, None))
    return (
        task and replace(task, experiment_in=None),
        task_id,
        f"array {query.job}: {jobs.state_counts(rows)}",
    )


def print_rows(rows: Sequence[JobRow], title: str, all_tasks: bool = False) -> None:
    if not rows:
        print(plain(f"There are no {title}."))
        return
    print("\n".join(job_table.printed(jobs.with_arrays_folded(rows), all_tasks)))
    how = "--job ID" if all(row.key == row.job_id for row in rows) else "PATH"
    print()
    print(
        plain(f"{words.sentence(title)}: {jobs.state_counts(rows)}. `dmon status {how}` shows one in full.")
    )
