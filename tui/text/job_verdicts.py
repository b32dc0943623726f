"""Gives a job its row, with one verdict from what its log and Slurm say."""

import os
import time
from dataclasses import replace

from dmon import words
from dmon.jobs import JobReading, SlurmJob
from dmon.snapshot import ENDED, Snapshot
from tui.text.jobs import (
    CURVE_CELLS,
    TROUBLE,
    JobRow,
)
from tui.text.sparkline import sparkline
from tui.text.summary import Severity, coverage, logged_step, verdict_of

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
