"""Takes the stacks that the observer has logged, with the verdict of the hang check."""

import math

from dmon import words
from dmon.health import stacks, startup
from dmon.health.hang.detect import judge_alive
from dmon.health.hang.status import STALE_S, RankStatus, status_of
from dmon.health.results import Diagnosis
from dmon.model.run_at import RunAt
from dmon.stacks.folding import fold
from dmon.stacks.suspect import names
from dmon.stacks.values import STOPPED, RankStack, StackReport, Suspect

# A heartbeat carries the stack once a step is this late, so the hang check need not wait any longer.
LOGGED_AFTER_S = 5.0


def logged_report(at: RunAt, diagnosis: Diagnosis | None) -> StackReport | None:
    """None if no rank has logged a stack since the last step. `diagnosis` is the run's own.

    A report without findings has a recent stack of every rank.
    """
    quiet_s, at = at.quiet_s, RunAt(at.run, at.moment, at.run.last_write)
    since = max(at.attempt_curve().time[-1:].tolist(), default=-math.inf)
    procs = at.alive or at.procs.values()
    ranks = [_rank_stack(at, status_of(at, proc, since, LOGGED_AFTER_S), since) for proc in procs]
    if not any(rank.stack for rank in ranks):
        return None
    remark = None
    if at.alive and not (diagnosis and diagnosis.cause == "hang"):
        verdict = judge_alive(at, LOGGED_AFTER_S)
        diagnosis = verdict.diagnosis
        remark = startup.remark(at) if verdict.state == "starting" else verdict.remark
    named = diagnosis.rank if diagnosis and diagnosis.cause == "hang" else None
    proc = None if named is None else at.procs.get(named)
    suspect = Suspect(proc.rank, proc.host, proc.start.pid) if proc else None
    findings = []
    if not at.alive:
        findings.append("The job has ended. These are the last stacks that it logged.")
    elif quiet_s > STALE_S:
        findings.append(f"These stacks are old: the job has logged nothing for {words.duration(quiet_s)}.")
    if missing := [rank for rank in ranks if not rank.stack]:
        findings.append(f"The log has no stack of {names(missing)}.")
    if absent := set(range(at.world_size or 0)) - at.procs.keys():
        findings.append(f"The log has no start of {words.ranks_phrase(absent)}.")
    headline = diagnosis.message if diagnosis else remark or "The log shows no hang."
    return StackReport("log", headline, suspect, fold(ranks, suspect), tuple(findings))


def _rank_stack(at: RunAt, status: RankStatus, since: float) -> RankStack:
    proc, beat = status.proc, status.proc.last_beat(at.moment.time)
    text = status.stack
    if not status.stale or not (at.alive or text):
        text = beat.stack if beat and beat.time > since else None
    return RankStack(
        proc.rank,
        proc.host,
        proc.start.pid,
        stack=stacks.frames_of(text),
        place="collective" if status.in_collective else "gpu" if status.is_ahead_of_gpu else "unclear",
        problem=None if text else "the log has none",
        state=STOPPED if status.state == "stopped" else None,
        launch=stacks.frames_of(status.wait_stack) if status.is_ahead_of_gpu else (),
    )
