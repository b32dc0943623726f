"""Tells from the heartbeats whether a job hangs, and which rank the others wait for."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from dmon import words
from dmon.health import stacks
from dmon.health.results import Diagnosis, Evidence, Verdict
from dmon.model.curve import RECENT_STEPS, finite_median
from dmon.model.reading.rank_process import BEAT_TIME, RankProcess
from dmon.model.reading.table import Derived
from dmon.model.run_at import RunAt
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

# Phases that may last any time, and in which one rank may work while the others wait.
_LONG_PHASES = {"eval": "evaluating", "checkpoint": "saving a checkpoint", "compile": "compiling"}


@dataclass(frozen=True)
class _RankStatus:
    """What the hang check knows of one rank that has not ended."""

    proc: RankProcess
    # When its last record was written, and when it last got any work done, on the run's clock.
    last_record: float
    moved: float
    # Whether its heartbeats have stopped.
    stale: bool
    # From its last heartbeat, or from its launcher, which also sees the process's state.
    line: int | None
    collectives: int | None = None
    phase: str | None = None
    stack: str | None = None
    state: str | None = None

    @property
    def in_collective(self) -> bool:
        return self.phase == "sync" or stacks.waits_in_collective(self.stack)

    @property
    def activity(self) -> str:
        in_phase = f"in its {self.phase} phase" if self.phase else "making no progress"
        return stacks.code_location(self.stack) or in_phase


def _threshold_s(at: RunAt) -> float:
    # The first step of an attempt includes its start-up, so it counts only while it is the only one.
    durations = at.attempt_curve(names.STEP_S)
    usual = (durations[1:] if len(durations) > 1 else durations).recent
    if usual is None:
        usual = finite_median(np.diff(at.attempt_curve().time[-RECENT_STEPS:]).tolist())
    return max(HANG_FLOOR_S, HANG_STEPS * (usual or 0.0))


def last_record_time(at: RunAt, proc: RankProcess) -> float:
    beat = proc.last_beat(at.moment.time)
    return max(proc.began, *at.recent(proc.rank).get(Derived.TIME, []), beat.time if beat else proc.began)


def diagnose_hang(at: RunAt) -> Diagnosis | None:
    """For a run that is known to hang, however briefly."""
    since = max(at.attempt_curve().time[-1:].tolist(), default=-math.inf)
    ranks = [_status_of(at, proc, since, 0.0) for proc in at.alive]
    return _hung(at, ranks, (at.now or 0.0) - max(rank.moved for rank in ranks)).diagnosis


def judge_alive(at: RunAt, hang_after: float | None) -> Verdict:
    """The state of a harness run in which some ranks have not ended."""
    now, limit = at.now or 0.0, _threshold_s(at) if hang_after is None else hang_after
    progress = at.attempt_curve()
    if len(progress) and now - progress.time[-1] < min(limit, STALE_S):
        return Verdict("running")
    since = float(progress.time[-1]) if len(progress) else -math.inf
    ranks = [_status_of(at, proc, since, limit) for proc in at.alive]
    stalls = [time for _, _, time in at.launcher_notes(Stall)]
    last_record = max([rank.last_record for rank in ranks] + stalls)
    if all(rank.stale and not rank.state for rank in ranks):
        if now - last_record < max(limit, STALE_S):
            return Verdict("running" if len(progress) else "starting")
        return _silent(at, hang_after, now - last_record)
    if not len(progress):
        return Verdict("starting", remark=_missing(at))
    # Measured between records, so that a log that is late to arrive cannot lengthen it.
    moved = max(rank.moved for rank in ranks)
    stuck_s = last_record - moved
    # With a low --hang-after, a rank may have written nothing since then and not yet count as silent.
    is_unclear = any(rank.last_record <= moved and not rank.stale for rank in ranks)
    if stuck_s < limit or is_unclear or (at.step == at.total_steps and len(at.alive) < len(at.procs)):
        return Verdict("running", remark=_busy(ranks, now - since))
    return _hung(at, ranks, stuck_s + now - last_record)


def _silent(at: RunAt, hang_after: float | None, silent_s: float) -> Verdict:
    """A job that already hung at its last record stays hung. Any other is silent."""
    remark = f"No rank has written a record for {words.duration(silent_s)}."
    if at.quiet_s:
        then = judge_alive(RunAt(at.run, at.moment, at.run.last_write), hang_after)
        if hung := then.diagnosis:
            return replace(then, diagnosis=replace(hung, message=f"{hung.message} {remark}"))
    return Verdict("silent", remark=remark)


def _status_of(at: RunAt, proc: RankProcess, since: float, limit: float) -> _RankStatus:
    beats = proc.beats_until(at.moment.time)
    beats = beats[:, max(int(beats[BEAT_TIME].searchsorted(since - proc.clock_offset)) - 2, 0) :]
    moved = max(*at.recent(proc.rank).get(Derived.TIME, []), proc.began, _last_movement(proc, beats))
    beat, last_record = proc.last_beat(at.moment.time), last_record_time(at, proc)
    interval = finite_median(np.diff(beats[BEAT_TIME, -4:]).tolist()) or STALE_S
    stale = (at.now or last_record) - last_record > min(STALE_S, max(limit / 2, STALE_BEATS * interval))
    status = _RankStatus(proc, last_record, moved, stale, beat.line if beat else None)
    # A launcher that sees the heartbeat thread stand still knows sooner, and may have the stack.
    for stall, _, time in reversed(at.launcher_notes(Stall)):
        if stall.rank == proc.rank and time > last_record:
            return replace(status, stale=True, line=status.line or 0, stack=stall.stack, state=stall.state)
    # A stale rank's last record may be two steps old, so that phase and stack are no evidence.
    if stale or beat is None:
        return status
    return replace(status, collectives=beat.collectives, phase=beat.phase, stack=beat.stack)


def _last_movement(proc: RankProcess, beats: np.ndarray) -> float:
    steps, times, collectives, out_bytes, moving, stack = beats
    moved = (moving[1:] == 1) | (np.diff(steps) != 0)
    # Another program's heartbeats may lack `moving`. Then any new output or stack in a long phase counts.
    if (unknown := np.isnan(moving[1:])).any():
        phases = np.array([proc.stacks[int(index)][0] or "" for index in stack[1:]])
        active = np.isin(phases, list(_LONG_PHASES)) & ((np.diff(stack) != 0) | (np.diff(out_bytes) > 0))
        moved |= unknown & ((np.diff(collectives) > 0) | active | (phases == "compile"))
    return float(times[1:][moved][-1]) + proc.clock_offset if moved.any() else -math.inf


def _missing(at: RunAt) -> str | None:
    absent = set(range(at.world_size or 0)) - at.procs.keys()
    return f"Waiting for {words.ranks_phrase(absent)} to start." if absent else None


def _busy(ranks: list[_RankStatus], since_s: float) -> str:
    for phase, doing in _LONG_PHASES.items():
        if busy := [rank.proc.rank for rank in ranks if rank.phase == phase]:
            verb = "is" if len(busy) == 1 else "are"
            return f"No step for {words.duration(since_s)}: {words.ranks_phrase(busy)} {verb} {doing}."
    return f"No step for {words.duration(since_s)}."


def _hung(at: RunAt, ranks: list[_RankStatus], stuck_s: float) -> Verdict:
    alive = {rank.proc.rank: rank for rank in ranks}
    ended = [rank for rank in at.procs if rank not in alive]
    culprits = [] if ended else _culprits(ranks)
    at_fault = ended or [rank.proc.rank for rank in culprits]
    waiting = sorted(alive.keys() - at_fault)
    states = dict.fromkeys(waiting, "waiting" if at_fault else "hung")
    states.update({rank.proc.rank: "silent" if rank.stale else "hung" for rank in culprits})
    hosts = {at.host_of(rank) for rank in at_fault}
    host = hosts.pop() if len(hosts) == 1 else None
    one = len(at_fault) == 1
    if at_fault:
        what, advice = _fault(at, culprits, one, host)
        what = words.ranks_phrase(at_fault) + (f" ({host}) " if host else " ") + what
        if waiting:
            verb = "waits" if len(waiting) == 1 else "wait"
            what += f"; {words.ranks_phrase(waiting)} {verb} for {'it' if one else 'them'}"
    else:
        what = _without_culprit(ranks)
        advice = "Read the stacks in the evidence; for a collective, check the network with NCCL_DEBUG=INFO."
    when = "before its first step" if at.step is None else f"at step {at.step:,}"
    message = f"Hung for {words.duration(stuck_s)} {when}: {what}."
    # A whole node that is silent is named by its first rank. Several ranks that are merely stuck are not.
    named = one or (host is not None and bool(culprits) and culprits[0].stale)
    evidence = _folded_stacks(culprits) + _folded_stacks([alive[rank] for rank in waiting])
    diagnosis = Diagnosis("hang", at_fault[0] if named else None, host, message, advice, evidence)
    return Verdict("hung", diagnosis, states)


def _fault(at: RunAt, culprits: list[_RankStatus], one: bool, host: str | None) -> tuple[str, str]:
    """What the ranks at fault are doing, and the advice. Ranks that have ended are not in `culprits`."""
    has, are = ("has", "is") if one else ("have", "are")
    if not culprits:
        return f"{has} already ended", "Make every rank run the same number of steps and collectives."
    first, pid = culprits[0], culprits[0].proc.start.pid
    dump = f"py-spy dump --native --pid {pid}"
    if one and first.state == "stopped":
        return "is stopped, as by SIGSTOP or a debugger", f"Resume it with kill -CONT {pid} on that host."
    if one and first.stale and (location := stacks.code_location(first.stack)):
        return f"is {location}, in native code that lets no other thread run", f"See where with {dump}."
    if first.stale:
        silence = words.duration((at.now or 0) - max(rank.last_record for rank in culprits))
        check = f"{host or 'the host'} is up, and whether the process is stopped or stuck in native code"
        return f"{has} sent no heartbeat for {silence}", f"Check whether {check}: {dump}."
    if first.in_collective:
        return f"{are} {first.activity}", "Make every rank call the same collectives in the same order."
    return f"{are} {first.activity}", "Find what that code waits for; the whole stack is in the evidence."


def _culprits(ranks: list[_RankStatus]) -> list[_RankStatus]:
    """The ranks that the others wait for, by the rules that docs/diagnosis.md lists under Hangs."""
    if len(ranks) == 1:
        return ranks
    if stale := [rank for rank in ranks if rank.stale]:
        return stale
    outside = [rank for rank in ranks if not rank.in_collective]
    fewest = min((rank.collectives for rank in ranks if rank.collectives is not None), default=None)
    behind = [rank for rank in ranks if rank.collectives == fewest]
    # Under pipeline parallelism the counts differ by stage, so the stack breaks a tie among those behind.
    for suspects in ([rank for rank in behind if not rank.in_collective], outside, behind):
        if 0 < len(suspects) < len(ranks):
            return suspects
    groups: defaultdict[str, list[_RankStatus]] = defaultdict(list)
    for rank in ranks:
        groups[rank.activity].append(rank)
    smallest, *larger = sorted(groups.values(), key=len)
    return smallest if larger and len(smallest) < len(larger[0]) else []


def _without_culprit(ranks: list[_RankStatus]) -> str:
    places = {rank.activity for rank in ranks}
    if len(places) == 1:
        return f"all {len(ranks):,} ranks are {places.pop()}, so no one rank is to blame"
    return "the ranks wait in different places, and the log cannot tell which is at fault"


def _folded_stacks(ranks: list[_RankStatus]) -> tuple[Evidence, ...]:
    """One piece of evidence for each distinct stack, headed by the ranks that have it."""
    groups: defaultdict[str, list[_RankStatus]] = defaultdict(list)
    for rank in ranks:
        groups[(rank.stack or ("no heartbeat" if rank.stale else rank.activity)).rstrip()].append(rank)
    return tuple(
        Evidence(same[0].proc.path, same[0].line, f"{words.ranks_phrase(r.proc.rank for r in same)}:\n{text}")
        for text, same in groups.items()
    )
