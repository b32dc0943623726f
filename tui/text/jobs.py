"""The rows of the list of jobs: their order, and the one row of an array."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dmon import words
from dmon.catalog import Query
from dmon.jobs import SlurmJob
from tui.text.summary import Severity

CURVE_CELLS = 12
TROUBLE = ("error", "warning")


@dataclass(frozen=True)
class JobRow:
    """A job, an array, or a run without Slurm. It holds no curves, so many take little memory."""

    key: str
    job_id: str | None
    name: str
    state: str
    severity: Severity
    # What happened, and then what to do about it.
    verdict: str
    advice: str = ""
    job: SlurmJob | None = None
    query: Query | None = None
    log: str | None = None
    is_active: bool = False
    # When it last wrote, or else ended, started or was submitted.
    active_at: float | None = None
    # Its log has readings, names its job or is the harness's.
    is_training: bool = False
    step: int | None = None
    total_steps: int | None = None
    step_unit: str = "step"
    metric: str | None = None
    value: float | None = None
    curve: str = ""
    rate: float | None = None
    rate_unit: str = ""
    eta_s: float | None = None
    # For an array: its tasks, trouble first.
    tasks: "tuple[JobRow, ...]" = ()
    # The run as `dmon status --json` gives it, where that was asked for.
    report: Any = None

    @property
    def count(self) -> int:
        return self.job.count if self.job else sum(task.count for task in self.tasks) or 1

    @property
    def left_s(self) -> float | None:
        return max(self.job.deadline - time.time(), 0) if self.job and self.job.deadline else None


def in_order(rows: Iterable[JobRow]) -> list[JobRow]:
    """Errors, warnings, running jobs, queued ones, and then the rest. Within each, the latest first."""

    def place(row: JobRow) -> tuple[object, ...]:
        job = row.job or (row.tasks[0].job if row.tasks else None)
        is_queued = job is not None and job.queued
        trouble = (*TROUBLE, row.severity).index(row.severity)
        # A running job's last write would reorder the rows all the time.
        when = (job.submitted if job else None) if row.is_active else row.active_at
        return trouble, not row.is_active, is_queued, -(when or 0), _natural(row.key)

    return sorted(rows, key=place)


def _natural(key: str) -> tuple[int, str]:
    return len(key), key


def with_arrays_folded(rows: Iterable[JobRow]) -> list[JobRow]:
    """In order, with one row in place of each array's tasks."""
    single: list[JobRow] = []
    arrays: dict[str, list[JobRow]] = defaultdict(list)
    for row in rows:
        # A run under the working folder may name its task too.
        array, is_task, _ = (row.job_id or "").partition("_")
        (arrays[array] if is_task else single).append(row)
    for array, tasks in arrays.items():
        single.append(_array_row(array, in_order(tasks)) if len(tasks) > 1 else tasks[0])
    return in_order(single)


def _array_row(array: str, tasks: list[JobRow]) -> JobRow:
    """It has the verdict of its worst task, and the readings of none."""
    worst, verdict = tasks[0], f"{words.sentence(state_counts(tasks))}."
    if worst.severity in TROUBLE or all(task.job and task.job.queued for task in tasks):
        verdict += f" {worst.job_id}: {worst.verdict}"
    elif any(task.severity != "success" for task in tasks):
        worst = replace(worst, severity="information")
    names = [task.name for task in tasks]
    # Without Slurm, a task has the name of its log.
    name = worst.name if len(set(names)) == 1 else worst.name.partition(array)[0].rstrip("_-.")
    active_at = max((task.active_at for task in tasks if task.active_at), default=None)
    row = JobRow(f"{array}_*", array, name, worst.state, worst.severity, verdict, worst.advice)
    return replace(row, is_active=any(t.is_active for t in tasks), active_at=active_at, tasks=tuple(tasks))


def state_counts(rows: Sequence[JobRow]) -> str:
    """`1 failed, 3 running`, in the order of the rows."""
    counts: Counter[str] = Counter()
    for row in rows:
        counts[row.state] += row.count
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def is_worth_listing(row: JobRow) -> bool:
    """A folder holds many logs that are of no job at all, and some of them end in an error."""
    return row.is_training or row.key == row.job_id
