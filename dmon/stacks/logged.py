"""Takes the stacks that the observer has logged, with the verdict of the hang check."""

import math

from dmon import words
from dmon.health import stacks
from dmon.health.hang.detect import judge_alive
from dmon.health.hang.status import RankStatus, status_of
from dmon.health.results import Diagnosis
from dmon.model.run_at import RunAt
from dmon.stacks.folding import fold
from dmon.stacks.values import STOPPED, RankStack, StackReport, Suspect

# A heartbeat carries the stack once a step is this late, so the hang check need not wait any longer.
LOGGED_AFTER_S = 5.0


def logged_report(at: RunAt, diagnosis: Diagnosis | None) -> StackReport | None:
    """None if no rank has logged a stack since its last step. `diagnosis` is the run's own."""
    is_over = not at.alive
    since = max(at.attempt_curve().time[-1:].tolist(), default=-math.inf)
    statuses = [
        status_of(at, proc, since, LOGGED_AFTER_S) for proc in (at.procs.values() if is_over else at.alive)
    ]
    ranks = [_rank_stack(at, status, since) for status in statuses]
    if not any(rank.stack for rank in ranks):
        return None
    remark = "The job has ended. These are the last stacks that it logged."
    if not (diagnosis and diagnosis.cause == "hang") and not is_over:
        verdict = judge_alive(at, LOGGED_AFTER_S)
        diagnosis, remark = (
            verdict.diagnosis,
            verdict.remark or "These are the last stacks that the job logged.",
        )
    named = diagnosis.rank if diagnosis and diagnosis.cause == "hang" else None
    proc = at.procs.get(named) if named is not None else None
    suspect = Suspect(proc.rank, proc.host, proc.start.pid) if proc else None
    missing = [status.proc.rank for status, rank in zip(statuses, ranks, strict=True) if not rank.stack]
    findings = (f"The log has no stack of {words.ranks_phrase(missing)}.",) * bool(missing)
    return StackReport(
        "log", diagnosis.message if diagnosis else remark, suspect, fold(ranks, suspect), findings
    )


def _rank_stack(at: RunAt, status: RankStatus, since: float) -> RankStack:
    proc, beat = status.proc, status.proc.last_beat(at.moment.time)
    # Once the whole job is silent or has ended, its last heartbeats are all that there is.
    is_last = beat is not None and beat.time > max(since, at.run.last_time - 2 * LOGGED_AFTER_S)
    text, launch = status.stack, status.wait_stack
    if not text and beat and is_last and (not at.alive or at.quiet_s > LOGGED_AFTER_S):
        text, launch = beat.stack, beat.wait_stack
    return RankStack(
        proc.rank,
        proc.host,
        proc.start.pid,
        stack=stacks.frames_of(text),
        place="collective" if status.in_collective else "gpu" if status.is_ahead_of_gpu else "unclear",
        problem=None if text else "the log has none",
        state=STOPPED if status.state == "stopped" else None,
        launch=stacks.frames_of(launch) if status.is_ahead_of_gpu else (),
    )
