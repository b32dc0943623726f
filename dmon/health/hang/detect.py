"""Decides whether a job whose ranks are alive is running, starting, silent or hung."""

import math
from dataclasses import replace

import numpy as np

from dmon import words
from dmon.health import stacks
from dmon.health.hang.messages import hung_verdict
from dmon.health.hang.status import LONG_PHASES, OTHER_WORK, STALE_S, RankStatus, status_of
from dmon.health.results import Concern, Diagnosis, Verdict
from dmon.model.curve import RECENT_STEPS, finite_median
from dmon.model.reading.rank_process import BEAT_STEP, RankProcess
from dmon.model.run_at import RunAt
from parsers import names
from parsers.events import Stall

# Longer than NFS hides a write, and a tenth of what NCCL waits before it says anything.
HANG_FLOOR_S = 60.0
# A job with slow steps hangs when one has taken this many times the usual.
HANG_STEPS = 5


def _threshold_s(at: RunAt) -> float:
    # The first step of an attempt includes its start-up, so it counts only while it is the only one.
    durations = at.attempt_curve(names.STEP_S)
    usual = (durations[1:] if len(durations) > 1 else durations).recent
    if usual is None:
        usual = finite_median(np.diff(at.attempt_curve().time[-RECENT_STEPS:]).tolist())
    if not len(durations):
        usual = usual or max((proc.info.step_s or 0.0 for proc in at.alive), default=0.0)
    return max(HANG_FLOOR_S, HANG_STEPS * (usual or 0.0))


def _last_step_time(at: RunAt) -> float:
    """Of the attempt's last logged step. A thinned log tells of its first step before it has any."""
    if len(progress := at.attempt_curve()):
        return float(progress.time[-1])
    firsts = (proc.info.first_step_at + proc.clock_offset for proc in at.alive if proc.info.first_step_at)
    return max((time for time in firsts if time <= at.moment.time), default=-math.inf)


def _steps_unlogged(at: RunAt, proc: RankProcess, limit: float) -> bool:
    """Whether a thinned log's last heartbeat is of a rank that ends steps, and is recent enough to tell."""
    if not proc.start.log_every or (beat := proc.last_beat(at.moment.time)) is None:
        return False
    steps = proc.beats_until(at.moment.time)[BEAT_STEP, -2:]
    is_recent = (at.now or 0.0) - beat.time < min(limit, beat.next_s + STALE_S)
    return bool(steps[-1] > steps[0] and is_recent and not (beat.next_s and beat.phase))


def diagnose_hang(at: RunAt) -> Diagnosis | None:
    """For a run that is known to hang, however briefly."""
    since = _last_step_time(at)
    ranks = [status_of(at, proc, since, 0.0) for proc in at.alive]
    return hung_verdict(at, ranks, (at.now or 0.0) - max(rank.moved for rank in ranks)).diagnosis


def judge_alive(at: RunAt, hang_after: float | None) -> Verdict:
    """The state of a harness run in which some ranks have not ended."""
    now, limit = at.now or 0.0, _threshold_s(at) if hang_after is None else hang_after
    since = _last_step_time(at)
    has_trained = since != -math.inf
    running = Verdict("running", remark=_before_first_record(at) if has_trained else None)
    if now - since < min(limit, STALE_S):
        return running
    # Any rank that ends steps rules out a hang, so the others are not looked at.
    if has_trained and all(_steps_unlogged(at, proc, limit) for proc in (at.alive[0], at.alive[-1])):
        return running
    ranks = [status_of(at, proc, since, limit) for proc in at.alive]
    stalls = [time for _, _, time in at.launcher_notes(Stall)]
    last_record = max([rank.last_record for rank in ranks] + stalls)
    if all(rank.stale and not rank.state for rank in ranks):
        if now - last_record < max(limit, STALE_S):
            return running if has_trained else Verdict("starting")
        return _silent(at, hang_after, now - last_record)
    if not has_trained:
        return Verdict("starting")
    # Measured between records, so that a log that is late to arrive cannot lengthen it.
    moved = max(rank.moved for rank in ranks)
    # Time that all ranks skip is a clock that jumped, or a job that was suspended.
    stuck_s = last_record - moved - min(rank.skipped_s for rank in ranks)
    # With a low --hang-after, a rank may have written nothing since then and not yet count as silent.
    is_unclear = any(rank.last_record <= moved and not rank.stale for rank in ranks)
    is_unclear |= any(rank.may_be_moving for rank in ranks)
    if stuck_s < limit or is_unclear or (at.step == at.total_steps and len(at.alive) < len(at.procs)):
        stepped = max((rank.stepped for rank in ranks if rank.proc.start.log_every), default=since)
        return _busy(at, ranks, now - max(since, stepped), limit)
    return hung_verdict(at, ranks, stuck_s + now - last_record)


def _before_first_record(at: RunAt) -> str | None:
    if len(at.attempt_curve()):
        return None
    every = at.alive[0].start.log_every or 1
    return f"Training has begun. No step has a record yet, since one in {every:,} is logged."


def _silent(at: RunAt, hang_after: float | None, silent_s: float) -> Verdict:
    """A job that already hung at its last record stays hung. Any other is silent."""
    remark = f"No rank has written a record for {words.duration(silent_s)}."
    if at.quiet_s:
        then = judge_alive(RunAt(at.run, at.moment, at.run.last_write), hang_after)
        if hung := then.diagnosis:
            return replace(then, diagnosis=replace(hung, message=f"{hung.message} {remark}"))
    return Verdict("silent", remark=remark)


def _busy(at: RunAt, ranks: list[RankStatus], since_s: float, limit: float) -> Verdict:
    """A job that has ended no step lately, and does not hang."""
    is_done = at.step == at.total_steps
    since = words.duration(since_s)
    opening = f"The last planned step ended {since} ago" if is_done else f"No step for {since}"
    for kind, doing in (LONG_PHASES | OTHER_WORK).items():
        if busy := [rank for rank in ranks if kind in (rank.phase, rank.other_work)]:
            # A rank that waits for the others has background threads too.
            busy = [rank for rank in busy if kind in LONG_PHASES or not rank.in_collective] or busy
            places = {stacks.code_location(rank.stack) for rank in busy}
            who = words.ranks_phrase(rank.proc.rank for rank in busy) + (" is" if len(busy) == 1 else " are")
            # A loop that retries for ever also prints, so the user should look.
            in_doubt = kind in OTHER_WORK and since_s >= limit and not is_done
            where = f", {place}" if in_doubt and len(places) == 1 and (place := places.pop()) else ""
            concern: Concern | None = "no_steps" if in_doubt else None
            return Verdict("running", remark=f"{opening}: {who} {doing}{where}.", concern=concern)
    # Between two heartbeats of a thinned log, nothing says that the steps have stopped.
    is_known = not all(rank.may_be_moving for rank in ranks)
    return Verdict("running", remark=f"{opening}." if is_known else _before_first_record(at))
