"""Joins a Slurm job to its logs: where they are, and what Slurm knows that they do not say."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from dmon.control.slurm import Job
from dmon.health.cause.advice import ADVICE
from dmon.health.findings import ENDED, Diagnosis, State
from dmon.model.run import Run
from dmon.reading.follow import open_regular
from dmon.snapshot import Snapshot

# The harness says this as it starts, after whatever the batch script printed.
_HARNESS_FOLDER = re.compile(rb"harness: logging to (/[^\r\n]+)")
HEAD_BYTES = 1 << 20
# What Slurm's last word on a job says of a run whose log just breaks off.
_ENDINGS: dict[str, tuple[State, str | None]] = {
    "COMPLETED": ("finished", None),
    "CANCELLED": ("stopped", "interrupted"),
    "TIMEOUT": ("stopped", "time_limit"),
    "DEADLINE": ("stopped", "time_limit"),
    "PREEMPTED": ("stopped", "preempted"),
    "NODE_FAIL": ("failed", "node_failure"),
    "OUT_OF_MEMORY": ("failed", "host_oom"),
}


def log_paths(job: Job) -> tuple[Path, ...]:
    """Those that exist by now: its output files, and the folders in which the harness may have logged it."""
    usual = [job.work_dir / "logs"] if job.work_dir else []
    return readable([*readable_outputs(job), *usual, *announced_folders(job)])


def readable(paths: list[Path]) -> tuple[Path, ...]:
    return tuple(path for path in dict.fromkeys(paths) if os.access(path, os.R_OK))


def readable_outputs(job: Job) -> list[Path]:
    """An interactive job has none, and a batch job's may be /dev/null."""
    return [path for path in readable(list(job.outputs)) if path.is_file()]


def announced_folders(job: Job) -> list[Path]:
    folders = []
    for output in readable_outputs(job):
        with contextlib.suppress(OSError), os.fdopen(open_regular(output), "rb") as file:
            folders += [Path(os.fsdecode(found)) for found in _HARNESS_FOLDER.findall(file.read(HEAD_BYTES))]
    return folders


def job_news(job: Job) -> str:
    if job.state == "SUSPENDED":
        return f"Job {job.id} is suspended."
    if job.queued:
        return f"Job {job.id} is queued{' again' * bool(job.restarts)}: {job.reason or 'no reason given'}."
    return f"Slurm says that job {job.id} is {job.state}{f' ({job.reason})' if job.reason else ''}."


def still_true(job: Job | None, last_written: float) -> Job | None:
    """None for another job with the same id. One that has written since it was queued has begun."""
    if job is None or not job.could_write(last_written):
        return None
    if job.queued and last_written > job.asked:
        return replace(job, state="RUNNING", reason=None, started=job.started or job.asked)
    return job


def as_slurm_tells(run: Snapshot, job: Job | None, read: Run) -> Snapshot:
    """A log cannot say that its job is queued or begun again, and often does not say that it has ended."""
    if job and job.queued:
        return _between_attempts(run, "queued", job_news(job))
    if job and job.state == "RUNNING" and job.restarts and _shows_last_attempt(run, job, read):
        return _between_attempts(run, "starting", f"Job {job.id} has begun again. No step yet.")
    if job is None or job.active or run.state in ENDED:
        return run
    state, cause = _ENDINGS.get(job.state, ("failed", None))
    if state == "finished" and (run.format == "harness" or run.diagnosis):
        # The harness would have logged a good end, so the batch script has left before the training.
        state = "stopped"
    found = Diagnosis(cause, None, None, job_news(job), ADVICE[cause]) if cause else None
    ranks = tuple(rank._replace(state=state) if rank.state == run.state else rank for rank in run.ranks)
    return replace(
        run, state=state, remark=job_news(job), diagnosis=run.diagnosis or found, eta_s=None, ranks=ranks
    )


def _between_attempts(run: Snapshot, state: State, remark: str) -> Snapshot:
    """How the last attempt ended stays among the run's events, and its alerts have passed."""
    alerts = tuple(replace(each, end_step=run.step) if each.end_step is None else each for each in run.alerts)
    return replace(run, state=state, remark=remark, diagnosis=None, eta_s=None, alerts=alerts)


def _shows_last_attempt(run: Snapshot, job: Job, read: Run) -> bool:
    if run.state in ("starting", "running", "finished"):
        return False
    # A batch script or a launcher may have written again, but only the ranks' own files count.
    heard = [source.heard for source in read.sources if source.history.lives]
    return (job.started or 0) > max(heard or [read.heard]) or ends_with_requeue(run)


def ends_with_requeue(run: Snapshot) -> bool:
    """A requeued job may append to a plain log, which ends with Slurm's words on the last attempt."""
    cause = run.diagnosis.cause if run.diagnosis else None
    return run.format != "harness" and cause in ("preempted", "time_limit", "node_failure")
