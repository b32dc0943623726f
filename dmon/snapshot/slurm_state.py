"""Corrects a snapshot with what Slurm knows of the job and the log does not say."""

from dataclasses import replace

from dmon.health.failure.causes import ADVICE
from dmon.health.results import ENDED, Diagnosis, Evidence, RunState
from dmon.model.run import Run
from dmon.slurm.jobs import STEP_FAILURES, FailedStep, SlurmJob
from dmon.snapshot.values import Snapshot

# The state and the cause for each of Slurm's final states, for a run whose log has no ending.
_ENDINGS: dict[str, tuple[RunState, str | None]] = {
    "COMPLETED": ("finished", None),
    "CANCELLED": ("stopped", "interrupted"),
    "TIMEOUT": ("stopped", "time_limit"),
    "DEADLINE": ("stopped", "time_limit"),
    "PREEMPTED": ("stopped", "preempted"),
    "NODE_FAIL": ("failed", "node_failure"),
    "BOOT_FAIL": ("failed", "node_failure"),
    "OUT_OF_MEMORY": ("failed", "host_oom"),
}
_CRASHES = ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL")
_LIMITS = ("time_limit", "preempted")
# What a log shows of a process that the kernel killed, or whose node was lost, is no more than these.
_EFFECTS = ("killed", "peer_lost", "collective_timeout", "interrupted", "dataloader", "hang")


def with_slurm_state(run: Snapshot, job: SlurmJob | None, read: Run) -> Snapshot:
    """A log cannot say that its job is queued or begun again, and often does not say that it has ended."""
    if job and job.queued:
        return _between_attempts(run, "queued", job.summary)
    if job and job.state == "RUNNING" and job.restarts and _shows_last_attempt(run, job, read):
        return _between_attempts(run, "starting", f"Job {job.id} has begun again. No step yet.")
    if job is None:
        return run
    return _with_slurms_cause(run if job.active else _ended(run, job), job)


def with_job_id(run: Snapshot, job_id: str | None) -> Snapshot:
    """A file's name may hold no id, or only that of the job's array."""
    is_known = run.job_id not in (None, (job_id or "").partition("_")[0]) or run.format == "harness"
    return run if is_known or job_id is None else replace(run, job_id=job_id)


def ending_of(job: SlurmJob) -> tuple[RunState, Diagnosis | None]:
    """What Slurm alone tells of a job that has ended."""
    state, cause = _ENDINGS.get(job.state, ("failed", None))
    if cause is None and job.failed_step:
        state, cause = _ENDINGS[job.failed_step.state]
    return state, Diagnosis(cause, None, None, job.summary, ADVICE[cause]) if cause else None


def _ended(run: Snapshot, job: SlurmJob) -> Snapshot:
    # A plain log has finished at its last step, and may not show a crash in the last save.
    died_later = run.state == "finished" and run.format != "harness" and job.state in _CRASHES
    state, found = ending_of(job)
    if run.state in ENDED and not died_later:
        # A log that shows only the signal does not tell that it came from a time limit or a preemption.
        own = run.diagnosis
        if own and found and own.cause == "interrupted" and found.cause in _LIMITS and not own.planned:
            own = replace(own, cause=found.cause, message=f"{own.message} {job.summary}", advice=found.advice)
        return replace(run, diagnosis=own)
    if state == "finished" and (run.format == "harness" or run.diagnosis):
        # The harness would have logged a good end, so the batch script exited before the training did.
        state = "stopped"
    found = run.diagnosis or found
    ranks = tuple(rank._replace(state=state) if rank.state == run.state else rank for rank in run.ranks)
    return replace(run, state=state, remark=job.summary, diagnosis=found, eta_s=None, ranks=ranks)


def _with_slurms_cause(run: Snapshot, job: SlurmJob) -> Snapshot:
    """Only Slurm knows that the kernel killed a process for its memory, or that a node was lost."""
    failure = FailedStep(job.id, job.state, job.nodes) if job.state in STEP_FAILURES else job.failed_step
    if failure is None or (found := run.diagnosis) is None or run.state not in ("failed", "stopped"):
        return run
    evidence = Evidence(job.source if failure.id == job.id else "sacct", None, failure.line)
    cause = _ENDINGS[failure.state][1] or ""
    # A job may have gone on past a step that failed, until it was cancelled.
    if found.cause not in _EFFECTS or (run.state == "stopped" and job.state == "CANCELLED"):
        message = found.message if found.cause == cause else f"{found.message} {job.summary}"
        return replace(run, diagnosis=replace(found, message=message, evidence=(*found.evidence, evidence)))
    # The rank that was killed is the one that ran out of memory, but a rank that waited is no culprit.
    rank, host = (found.rank, found.host) if found.cause in ("killed", "dataloader") else (None, None)
    where = "" if rank is None else f" Rank {rank} was hit first."
    found = Diagnosis(cause, rank, host, job.summary + where, ADVICE[cause], (evidence, *found.evidence))
    return replace(run, state="failed", diagnosis=found)


def _between_attempts(run: Snapshot, state: RunState, remark: str) -> Snapshot:
    """How the last attempt ended stays among the run's events, and its alerts end."""
    alerts = tuple(replace(each, end_step=run.step) if each.end_step is None else each for each in run.alerts)
    return replace(run, state=state, remark=remark, diagnosis=None, eta_s=None, alerts=alerts)


def _shows_last_attempt(run: Snapshot, job: SlurmJob, read: Run) -> bool:
    if run.state in ("starting", "running", "finished"):
        return False
    # A batch script or a launcher may have written again, but only the ranks' own files count.
    last_write = [log.last_write for log in read.logs if log.parsed.procs]
    return (job.started or 0) > max(last_write or [read.last_write]) or ends_with_requeue(run)


def ends_with_requeue(run: Snapshot) -> bool:
    """A requeued job may append to a plain log, which ends with Slurm's message on the last attempt."""
    cause = run.diagnosis.cause if run.diagnosis else None
    return run.format != "harness" and cause in ("preempted", "time_limit", "node_failure")
