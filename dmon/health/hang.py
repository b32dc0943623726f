"""Tells from the heartbeats whether a job hangs, and which rank the others wait for."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from dmon import words
from dmon.health import stacks
from dmon.health.findings import Diagnosis, Evidence, Verdict
from dmon.model.pace import finite_median
from dmon.model.reading.rank_process import (
    BEAT_STEP,
    BEAT_TIME,
    COLLECTIVES,
    MOVING,
    NOTE,
    OUT_BYTES,
    LastBeat,
    RankProcess,
)
from dmon.model.reading.table import Derived
from dmon.model.run_at import RECENT_STEPS, RunAt
from parsers import names
from parsers.events import Stall

# Longer than NFS hides a write, and a tenth of what NCCL waits before it says anything.
HANG_FLOOR_S = 60.0
# A job with slow steps hangs when one has taken this many times the usual.
HANG_STEPS = 5
# The format promises a heartbeat every 5 s, so this many seconds without one is three missed.
STALE_S = 15.0
# With a low --hang-after, a heartbeat is still not stale before this many of its own intervals have passed.
STALE_BEATS = 2.5

# Phases that take as long as they take, and in which a rank may work alone.
_LONG_PHASES = {"eval": "evaluating", "checkpoint": "saving a checkpoint", "compile": "compiling"}


@dataclass(frozen=True)
class _RankStatus:
    proc: RankProcess
    beat: LastBeat | None
    # When its last record was written, and when it last got any work done, on the run's clock.
    last_record: float
    moved: float
    stale: bool
    # The process's state, where its launcher has looked.
    state: str | None = None

    @property
    def place(self) -> str | None:
        return stacks.place_in(self.beat.stack if self.beat else None)

    @property
    def in_collective(self) -> bool:
        return bool(self.beat and (self.beat.phase == "sync" or stacks.waits_in_collective(self.beat.stack)))


def threshold_s(at: RunAt, hang_after: float | None) -> float:
    if hang_after is not None:
        return hang_after
    # The first step of an attempt includes its start-up, so it counts only while it is the only one.
    durations = at.attempt_curve(at.attempt, names.STEP_S).mean
    usual = finite_median((durations[1:] if len(durations) > 1 else durations)[-RECENT_STEPS:].tolist())
    if usual is None:
        progress = at.attempt_curve(at.attempt, Derived.STEP)[-RECENT_STEPS:]
        usual = finite_median(np.diff(progress.time).tolist())
    return max(HANG_FLOOR_S, HANG_STEPS * (usual or 0.0))


def last_record_time(at: RunAt, proc: RankProcess) -> float:
    beat = proc.last_beat(at.moment.time)
    return max(proc.began, *at.recent(proc.rank).get(Derived.TIME, []), beat.time if beat else proc.began)


def diagnose_hang(at: RunAt) -> Diagnosis | None:
    """For a run that is known to hang, however briefly."""
    since = max(at.attempt_curve(at.attempt, Derived.STEP).time[-1:].tolist(), default=-math.inf)
    ranks = [_status_of(at, proc, since, 0.0) for proc in at.alive]
    return _hung(at, ranks, (at.now or 0.0) - max(rank.moved for rank in ranks)).diagnosis


def judge_alive(at: RunAt, hang_after: float | None) -> Verdict:
    """The state of a harness run in which some ranks have not ended."""
    alive = at.alive
    now, limit = at.now or 0.0, threshold_s(at, hang_after)
    progress = at.attempt_curve(at.attempt, Derived.STEP)
    if len(progress) and now - progress.time[-1] < min(limit, STALE_S):
        return Verdict("running")
    since = float(progress.time[-1]) if len(progress) else -math.inf
    ranks = [_status_of(at, proc, since, limit) for proc in alive]
    last_record = max(
        [*(rank.last_record for rank in ranks), *(time for _, _, time in at.launcher_notes(Stall))]
    )
    if all(rank.stale and not rank.state for rank in ranks):
        if now - last_record < max(limit, STALE_S):
            return Verdict("running" if len(progress) else "starting")
        return _silent(
            at, hang_after, f"No rank has written a record for {words.duration(now - last_record)}."
        )
    if not len(progress):
        return Verdict("starting", remark=_missing(at))
    # Measured between records, so that a log that is late to arrive cannot lengthen it.
    stuck_s = last_record - max(rank.moved for rank in ranks)
    if stuck_s < limit or (at.step == at.total_steps and len(alive) < len(at.procs)):
        return Verdict("running", remark=_busy(ranks, now - since))
    return _hung(at, ranks, stuck_s + now - last_record)


def _silent(at: RunAt, hang_after: float | None, remark: str) -> Verdict:
    """A job that hung until its last record is not silent for no reason."""
    if at.quiet_s:
        then = judge_alive(RunAt(at.run, at.moment, at.run.last_write), hang_after)
        if then.diagnosis:
            return replace(
                then, diagnosis=replace(then.diagnosis, message=f"{then.diagnosis.message} {remark}")
            )
    return Verdict("silent", remark=remark)


def _status_of(at: RunAt, proc: RankProcess, since: float, limit: float) -> _RankStatus:
    recent = at.recent(proc.rank).get(Derived.TIME, [proc.began])[-1]
    stepped = max(recent, proc.began)
    beats = proc.beats_until(at.moment.time)
    beats = beats[:, max(int(beats[BEAT_TIME].searchsorted(since - proc.clock_offset)) - 2, 0) :]
    beat = proc.last_beat(at.moment.time)
    last_record = last_record_time(at, proc)
    interval = finite_median(np.diff(beats[BEAT_TIME, -4:]).tolist()) or STALE_S
    stale = (at.now or last_record) - last_record > max(
        min(STALE_S, limit / 2), min(STALE_BEATS * interval, STALE_S)
    )
    # A launcher that sees the heartbeat thread stand still knows sooner, and may have the stack.
    stalls = [
        stall for stall, _, time in at.launcher_notes(Stall) if stall.rank == proc.rank and time > last_record
    ]
    state = None
    if stalls:
        stall = stalls[-1]
        stale, state = True, stall.state
        beat = LastBeat(
            last_record, beat.step if beat else 0, None, None, stall.stack, beat.line if beat else 0
        )
    elif stale and beat:
        # Its last record may be two steps old, so that phase and stack are no evidence.
        beat = replace(beat, phase=None, stack=None)
    return _RankStatus(proc, beat, last_record, max(stepped, _last_movement(proc, beats)), stale, state)


def _last_movement(proc: RankProcess, beats: np.ndarray) -> float:
    if beats.shape[1] < 2:
        return -math.inf
    change, later = np.diff(beats), beats[:, 1:]
    moved = (later[MOVING] == 1) | (change[BEAT_STEP] != 0)
    # Another program's heartbeats may not say whether it moves. Then any sign of life in a long phase counts.
    if (unsaid := np.isnan(later[MOVING])).any():
        phases = np.array([proc.notes[int(note)][0] or "" for note in later[NOTE]])
        signs = (change[NOTE] != 0) | (change[OUT_BYTES] > 0)
        long = np.isin(phases, list(_LONG_PHASES))
        moved |= unsaid & ((change[COLLECTIVES] > 0) | (long & signs) | (phases == "compile"))
    times = later[BEAT_TIME, moved]
    return float(times[-1]) + proc.clock_offset if len(times) else -math.inf


def _missing(at: RunAt) -> str | None:
    absent = set(range(at.world_size or 0)) - at.procs.keys()
    return f"Waiting for {words.ranks_phrase(absent)} to start." if absent else None


def _busy(ranks: list[_RankStatus], since_s: float) -> str:
    for phase, doing in _LONG_PHASES.items():
        if busy := [rank.proc.rank for rank in ranks if rank.beat and rank.beat.phase == phase]:
            verb = "is" if len(busy) == 1 else "are"
            return f"No step for {words.duration(since_s)}: {words.ranks_phrase(busy)} {verb} {doing}."
    return f"No step for {words.duration(since_s)}."


def _hung(at: RunAt, ranks: list[_RankStatus], stuck_s: float) -> Verdict:
    when = "before its first step" if at.step is None else f"at step {at.step:,}"
    opening = f"Hung for {words.duration(stuck_s)} {when}"
    gone = [proc for proc in at.procs.values() if all(rank.proc is not proc for rank in ranks)]
    culprits = [] if gone else _culprits(ranks)
    at_fault = [proc.rank for proc in gone] or [rank.proc.rank for rank in culprits]
    waiting = [rank.proc.rank for rank in ranks if rank.proc.rank not in at_fault]
    states = dict.fromkeys(waiting, "waiting" if at_fault else "hung")
    states.update({rank.proc.rank: "silent" if rank.stale else "hung" for rank in culprits})
    hosts = {at.host_of(rank) for rank in at_fault}
    host = hosts.pop() if len(hosts) == 1 else None
    one = len(at_fault) == 1
    who = words.ranks_phrase(at_fault) + (f" ({host})" if host else "")
    if gone:
        what = f"{who} {'has' if one else 'have'} already ended"
        advice = "Make every rank run the same number of steps and collectives."
    elif one and culprits[0].state == "stopped":
        what = f"{who} is stopped, as by SIGSTOP or a debugger"
        advice = f"Let it go on with kill -CONT {culprits[0].proc.start.pid} on that host."
    elif one and culprits[0].stale and culprits[0].place:
        what = f"{who} is {culprits[0].place}, in native code that lets no other thread run"
        advice = f"See where with py-spy dump --native --pid {culprits[0].proc.start.pid}."
    elif culprits and culprits[0].stale:
        silence = words.duration((at.now or 0) - max(rank.last_record for rank in culprits))
        what = f"{who} {'has' if one else 'have'} sent no heartbeat for {silence}"
        advice = (
            f"Check whether {host or 'the host'} is up, and whether the process is stopped or "
            "stuck in native "
            f"code: py-spy dump --native --pid {culprits[0].proc.start.pid}."
        )
    elif culprits:
        what = f"{who} {'is' if one else 'are'} {_whereabouts(culprits[0])}"
        advice = (
            "Make every rank call the same collectives in the same order."
            if culprits[0].in_collective
            else "Find what that code waits for; the whole stack is in the evidence."
        )
    else:
        what = _all_alike(ranks)
        advice = "Read the stacks in the evidence; for a collective, check the network with NCCL_DEBUG=INFO."
    if at_fault and waiting:
        verb = "waits" if len(waiting) == 1 else "wait"
        what += f"; {words.ranks_phrase(waiting)} {verb} for {'it' if one else 'them'}"
    # A whole node that is silent is named by its first rank. Several ranks that are merely stuck are not.
    named = one or (host is not None and bool(culprits) and culprits[0].stale)
    evidence = _folded_stacks(culprits) + _folded_stacks([r for r in ranks if r.proc.rank in set(waiting)])
    diagnosis = Diagnosis(
        "hang", at_fault[0] if named else None, host, f"{opening}: {what}.", advice, evidence
    )
    return Verdict("hung", diagnosis, states)


def _culprits(ranks: list[_RankStatus]) -> list[_RankStatus]:
    """A stale heartbeat first, then a rank outside any collective, the fewest collectives, the odd
    one out.
    """
    if len(ranks) == 1:
        return ranks
    if stale := [rank for rank in ranks if rank.stale]:
        return stale
    outside = [rank for rank in ranks if not rank.in_collective]
    counts = [rank.beat.collectives if rank.beat else None for rank in ranks]
    fewest = min((count for count in counts if count is not None), default=None)
    behind = [rank for rank, count in zip(ranks, counts, strict=True) if count == fewest]
    # Under pipeline parallelism the counts differ by stage, so the stack breaks a tie among those behind.
    for suspects in ([rank for rank in behind if not rank.in_collective], outside, behind):
        if 0 < len(suspects) < len(ranks):
            return suspects
    groups: defaultdict[str, list[_RankStatus]] = defaultdict(list)
    for rank in ranks:
        groups[_whereabouts(rank)].append(rank)
    smallest, *larger = sorted(groups.values(), key=len)
    return smallest if larger and len(smallest) < len(larger[0]) else []


def _whereabouts(rank: _RankStatus) -> str:
    phase = rank.beat.phase if rank.beat else None
    return rank.place or (f"in its {phase} phase" if phase else "making no progress")


def _all_alike(ranks: list[_RankStatus]) -> str:
    places = {_whereabouts(rank) for rank in ranks}
    if len(places) == 1:
        return f"all {len(ranks):,} ranks are {places.pop()}, so no one rank is to blame"
    return "the ranks wait in different places, and the log cannot tell which is at fault"


def _folded_stacks(ranks: list[_RankStatus]) -> tuple[Evidence, ...]:
    groups: defaultdict[str, list[_RankStatus]] = defaultdict(list)
    for rank in ranks:
        stack = rank.beat.stack if rank.beat else None
        groups[(stack or ("no heartbeat" if rank.stale else _whereabouts(rank))).rstrip()].append(rank)
    return tuple(
        Evidence(
            group[0].proc.path,
            group[0].beat.line if group[0].beat else None,
            f"{words.ranks_phrase(rank.proc.rank for rank in group)}:\n{stack}",
        )
        for stack, group in groups.items()
    )
