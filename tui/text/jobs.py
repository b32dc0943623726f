"""The rows of the list of jobs: each job's verdict, their order, and the one row of an array."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dmon import words
from dmon.catalog import Query
from dmon.jobs import JobReading, SlurmJob
from dmon.snapshot import ENDED, Snapshot
from tui.text import numbers
from tui.text.sparkline import sparkline
from tui.text.summary import Severity, coverage, logged_step, verdict_of

CURVE_CELLS = 12
TROUBLE = ("error", "warning")
# A shell ends with the code of whatever was typed last, or at its time limit, and neither is trouble.
_SHELLS = ("bash", "sh", "zsh", "fish", "csh", "tcsh", "interactive")
# For a job without a run, of which only Slurm's state is known.
_SLURM_WORDS = {"OUT_OF_MEMORY": "failed", "NODE_FAIL": "failed", "BOOT_FAIL": "failed"}
_CUT_SHORT = ("TIMEOUT", "DEADLINE", "PREEMPTED")
# A log that prints only every so many steps may end a little before its total.
_NEARLY_ALL = 0.9
# Such a job waits until its user acts.
_NEVER_STARTS = (
    *("DependencyNeverSatisfied", "BadConstraints", "launch failed", "JobHoldMaxRequeue"),
    *("PartitionTimeLimit", "PartitionNodeLimit", "Invalid"),
)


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


def job_row(reading: JobReading) -> JobRow:
    listed, logs, run = reading.listed, reading.logs, reading.snapshot
    job = listed.job
    log = run.path if run else next(iter(logs.outputs), None)
    name = job.name if job else run.name if run else logs.runs[0].name if logs.runs else listed.key
    row = JobRow(listed.key, listed.job_id, name, "", "information", "", job=job, query=logs.query)
    if job:
        row = replace(row, is_active=job.active, active_at=job.ended or job.started or job.submitted)
        row = _by_slurm(row, job, reading)
    if run:
        logged = _by_log(row, run)
        if job and job.queued:
            row = replace(logged, severity=row.severity, verdict=row.verdict, advice=row.advice)
        elif job:
            row = (
                _while_active(logged, job) if job.active else _after_end(logged, job, run, logs.continued_by)
            )
        else:
            row = logged
        if reading.last_line:
            row = replace(row, verdict=f"{row.verdict} Last line: {reading.last_line}")
    elif not job and not reading.is_read:
        row = replace(row, state="reading")
    elif not job:
        # Only an array's task is listed like this, and nothing says that it is well.
        verdict = (
            f"No training lines. Last line: {reading.last_line}"
            if reading.last_line
            else "It has printed nothing."
        )
        row = replace(row, state="unknown", severity="warning", verdict=verdict)
    return replace(row, log=str(log) if log else None)


def _by_slurm(row: JobRow, job: SlurmJob, reading: JobReading) -> JobRow:
    """Nothing is known of its training, so nothing is called healthy."""
    state = "queued" if job.state == "PENDING" else _SLURM_WORDS.get(job.state, job.state.lower())
    if job.queued:
        is_stuck = (job.reason or "").replace("_", " ").startswith(_NEVER_STARTS)
        verdict = f"{'Queued again' if job.restarts else 'Queued'}: {job.reason or 'no reason given'}."
        verdict = job.summary if job.state == "SUSPENDED" else verdict
        advice = "It will not start until that is changed." * is_stuck
        severity: Severity = "warning" if is_stuck else "information"
        return replace(row, state=state, severity=severity, verdict=verdict, advice=advice)
    severity = _severity_of(job)
    if not reading.is_read:
        seen = "Reading its log ..."
    elif reading.last_line:
        seen = f"{'No training lines. ' * (severity not in TROUBLE)}Last line: {reading.last_line}"
    elif reading.logs.outputs:
        seen = "It has printed nothing."
    else:
        seen = reading.logs.missing or (
            "It prints to a terminal." if job.has_started else "It never started."
        )
    if severity in TROUBLE:
        seen = f"{_ending(job)} {seen}"
    elif (reading.last_line or "").startswith("slurm_script:"):
        severity, seen = "warning", f"No training lines, and an error in {reading.last_line}"
    return replace(row, state=state, severity=severity, verdict=seen)


def _severity_of(job: SlurmJob) -> Severity:
    is_shell = not job.is_batch and job.name.rpartition("/")[2] in _SHELLS
    if job.state in _SLURM_WORDS or (job.state == "FAILED" and not is_shell):
        return "error"
    by_another = job.cancelled_by not in (None, os.getuid())
    is_cut_short = (job.state in _CUT_SHORT or by_another) and not is_shell
    return "warning" if is_cut_short or job.failed_step else "information"


def _ending(job: SlurmJob) -> str:
    """Slurm's word in short, since the row has the job's id."""
    step = job.failed_step
    in_step = f", step {step.id} {step.state}" if step and step.state != job.state else ""
    return f"{job.state}{f' ({job.detail})' if job.detail else ''}{in_step}."


def _by_log(row: JobRow, run: Snapshot) -> JobRow:
    job, rate, main = row.job, run.throughput, run.headline
    severity, verdict = verdict_of(run)
    advice = ""
    if run.diagnosis:
        verdict, advice = run.diagnosis.message, run.diagnosis.advice
    elif verdict.endswith(limits := coverage(run)):
        verdict, advice = verdict.removesuffix(limits).rstrip(), limits
    return replace(
        row,
        state=run.state,
        severity=severity,
        verdict=verdict,
        advice=advice,
        is_active=row.is_active if job else run.state not in (*ENDED, "silent"),
        active_at=row.active_at if job and job.state != "RUNNING" else time.time() - run.quiet_s,
        is_training=bool(main or run.step is not None or run.job_id or run.format == "harness"),
        step=logged_step(run),
        total_steps=run.total_steps,
        step_unit=run.step_unit,
        metric=main.name if main and len(main.curve) else None,
        value=main.last if main else None,
        curve=sparkline(main.curve.mean, CURVE_CELLS) if main else "",
        rate=rate.latest if rate else None,
        rate_unit=rate.unit if rate else "",
        eta_s=run.eta_s,
    )


def _while_active(row: JobRow, job: SlurmJob) -> JobRow:
    if row.state == "failed":
        return replace(row, verdict=f"{row.verdict} The job still holds its nodes.")
    if job.failed_step:
        return _warned(row, f"Slurm says {_ending(job)}")
    if row.left_s is not None and row.eta_s is not None and row.eta_s > row.left_s:
        late = f"It needs {words.duration(row.eta_s)} more, and has {words.duration(row.left_s)} left."
        return _warned(row, late, "Make sure that it saves a checkpoint.")
    return row


def _warned(row: JobRow, warning: str, advice: str = "") -> JobRow:
    """Trouble that the log shows stays first."""
    if row.severity in TROUBLE:
        return replace(row, verdict=f"{row.verdict} {warning}")
    return replace(row, severity="warning", verdict=warning, advice=advice)


def _after_end(row: JobRow, job: SlurmJob, run: Snapshot, continued_by: str | None) -> JobRow:
    """Where Slurm and the log disagree, the row has both, and is trouble if either says so."""
    of_slurm, found = _severity_of(job), run.diagnosis
    cause = found.cause if found else None
    if of_slurm in TROUBLE and row.severity not in TROUBLE:
        severity = "warning" if found and found.planned else of_slurm
        row = replace(row, severity=severity, verdict=f"{row.verdict} Slurm says {_ending(job)}")
    elif found is None and (run.state != "finished" or of_slurm in TROUBLE):
        row = replace(row, verdict=f"{row.verdict} Slurm says {_ending(job)}")
    elif job.state == "COMPLETED" and run.state == "failed" and not job.failed_step:
        row = replace(row, verdict=f"{row.verdict} Slurm says COMPLETED all the same.")
    elif job.state == "CANCELLED" and cause == "interrupted" and of_slurm not in TROUBLE:
        row = replace(row, severity="information", advice="")
    elif row.severity == "success" and row.step and row.step < (row.total_steps or 0) * _NEARLY_ALL:
        row = replace(
            row, severity="information", verdict=f"{row.verdict} That is short of its planned total."
        )
    if continued_by:
        is_routine = cause in ("time_limit", "preempted", "interrupted")
        verdict = f"{row.verdict} Job {continued_by} went on with it."
        row = replace(row, severity="information" if is_routine else row.severity, verdict=verdict, advice="")
    return row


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


def progress(row: JobRow, short: bool = False) -> str:
    if row.step is None:
        return ""
    count = numbers.short if short else numbers.whole
    unit = "" if row.step_unit == "step" else f"{row.step_unit[:2] if short else row.step_unit} "
    return unit + count(row.step) + (f"/{count(row.total_steps)}" if row.total_steps else "")


def rate(row: JobRow, digits: int = 3) -> str:
    unit = row.rate_unit.replace("tokens", "tok").replace("samples", "smp").replace("steps", "it")
    return "" if row.rate is None else f"{numbers.short(row.rate, digits)} {unit}"


def age(row: JobRow) -> str:
    return "" if row.active_at is None else _length(max(time.time() - row.active_at, 0))


def eta(row: JobRow) -> str:
    """`2h>40m` where the ETA is past the time left, and `2h<5h` where it is not."""
    if row.left_s is None:
        return "" if row.eta_s is None else _length(row.eta_s)
    if row.eta_s is None:
        return f"{numbers.UNKNOWN}/{_length(row.left_s)}"
    return f"{_length(row.eta_s)}{'>' if row.eta_s > row.left_s else '<'}{_length(row.left_s)}"


def _length(seconds: float) -> str:
    """In three characters."""
    units = ((1, 100, "s"), (60, 100, "m"), (3600, 48, "h"), (86_400, 1000, "d"))
    fitting = (f"{seconds / size:.0f}{unit}" for size, limit, unit in units if seconds / size < limit - 0.5)
    return next(fitting, "long")
