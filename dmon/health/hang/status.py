"""What one rank was last seen doing, and when it last got any work done."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dmon.health import stacks
from dmon.model.curve import RECENT_STEPS, finite_median
from dmon.model.reading.rank_process import BEAT_STEP, BEAT_TIME, RankProcess, late_s
from dmon.model.reading.table import Derived
from dmon.model.run_at import RunAt
from parsers.events import Stall

# The format promises a heartbeat every 5 s, so this many seconds without one is three missed.
STALE_S = 15.0
# With a low --hang-after, a heartbeat is still not stale before this many of its own intervals have passed.
STALE_BEATS = 2.5

# Phases that may last any time, and in which one rank may work while the others wait.
LONG_PHASES = {"eval": "evaluating", "checkpoint": "saving a checkpoint", "compile": "compiling"}
# The same for a heartbeat's `activity`.
OTHER_WORK = {
    "network": "sending or receiving data",
    "disk": "reading or writing data",
    "child": "waiting for a child process that is at work",
    "output": "printing output",
}


@dataclass(frozen=True)
class RankStatus:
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
    gpu_state: str | None = None
    wait_stack: str | None = None
    other_work: str | None = None
    # The time since it moved that its heartbeats skip.
    skipped_s: float = 0.0
    # When its heartbeats last showed a new step.
    stepped: float = -math.inf
    # Its log is thinned, and it may have made progress since its last record.
    may_be_moving: bool = False

    @property
    def is_ahead_of_gpu(self) -> bool:
        """The GPU has work left to do, so the host's stack does not say where the rank is stuck."""
        return self.gpu_state in ("busy", "waiting")

    @property
    def may_wait_for_launch(self) -> bool:
        """Some operators, such as DTensor's, hold the GIL while CUDA's launch queue is full."""
        is_on_gpu = self.proc.info.gpu_uuid is not None
        return self.stale and is_on_gpu and self.state != "stopped" and stacks.is_in_torch(self.stack)

    @property
    def place(self) -> str | None:
        """The stack that says where the rank is stuck."""
        return self.wait_stack if self.is_ahead_of_gpu else self.stack

    @property
    def in_collective(self) -> bool:
        if self.is_ahead_of_gpu:
            return self.gpu_state == "waiting"
        # With its training stream idle, it waits for another stream, which is where NCCL runs.
        if self.gpu_state == "idle" and stacks.is_in_synchronize(self.stack):
            return True
        return self.phase == "sync" or stacks.waits_in_collective(self.stack)

    @property
    def activity(self) -> str:
        if self.gpu_state == "busy":
            return "busy on the GPU"
        if self.phase == "checkpoint" and not self.is_ahead_of_gpu:
            return f"saving a checkpoint {stacks.code_location(self.stack) or ''}".rstrip()
        in_phase = f"in its {self.phase} phase" if self.phase else "making no progress"
        return stacks.code_location(self.place) or in_phase


def last_record_time(at: RunAt, proc: RankProcess) -> float:
    beat = proc.last_beat(at.moment.time)
    return max(proc.began, *at.recent(proc.rank).get(Derived.TIME, []), beat.time if beat else proc.began)


def next_record_due(at: RunAt, proc: RankProcess) -> float:
    """From when on a rank's silence counts. A thinned log's heartbeats say how long the next may take."""
    beat = proc.last_beat(at.moment.time)
    return max(last_record_time(at, proc), beat.time + beat.next_s if beat else -math.inf)


def status_of(at: RunAt, proc: RankProcess, since: float, limit: float) -> RankStatus:
    beats = proc.beats_until(at.moment.time)
    beats = beats[:, max(int(beats[BEAT_TIME].searchsorted(since - proc.clock_offset)) - 2, 0) :]
    worked = _last_movement(proc, beats, is_after_last_step=at.step == (at.total_steps or -1))
    moved = max(*at.recent(proc.rank).get(Derived.TIME, []), proc.began, worked)
    beat, last_record = proc.last_beat(at.moment.time), last_record_time(at, proc)
    due = max(last_record, beat.time + beat.next_s) if beat else last_record
    interval = finite_median(np.diff(beats[BEAT_TIME, -4:]).tolist()) or STALE_S
    stale = (at.now or due) - due - at.unread_s(proc) > min(STALE_S, max(limit / 2, STALE_BEATS * interval))
    status = RankStatus(
        proc,
        last_record,
        moved,
        stale,
        beat.line if beat else None,
        skipped_s=_skipped_s(beats[:, beats[BEAT_TIME] + proc.clock_offset > max(moved, since)]),
        stepped=max(
            beats[BEAT_TIME, 1:][np.diff(beats[BEAT_STEP]) > 0][-1:] + proc.clock_offset, default=since
        ),
    )
    # A launcher that sees the heartbeat thread stand still knows sooner, and may have the stack.
    for stall, _, time in reversed(at.launcher_notes(Stall)):
        if stall.rank == proc.rank and time > last_record:
            if due > last_record and stall.silent_s is not None:  # It went on unlogged until it stalled.
                status = replace(status, moved=max(moved, min(due, time - stall.silent_s)))
            return replace(status, stale=True, line=status.line or 0, stack=stall.stack, state=stall.state)
    # A stale rank's last record may be two steps old, so that phase and stack are no evidence.
    if stale or beat is None:
        return status
    status = replace(status, may_be_moving=beat.next_s > 0)
    status = replace(status, collectives=beat.collectives, phase=beat.phase, stack=beat.stack)
    return replace(status, gpu_state=beat.gpu_state, wait_stack=beat.wait_stack, other_work=beat.activity)


def _skipped_s(beats: np.ndarray) -> float:
    pauses = np.maximum(late_s(beats), 0.0)
    usual = finite_median(pauses[-RECENT_STEPS:].tolist()) or 0.0
    return float(pauses[pauses > max(STALE_S, STALE_BEATS * usual)].sum())


def _last_movement(proc: RankProcess, beats: np.ndarray, is_after_last_step: bool) -> float:
    steps, times, collectives, out_bytes, moving, stack, *_ = beats
    moved = (moving[1:] == 1) | (np.diff(steps) != 0)
    printed, elsewhere = np.diff(out_bytes) > 0, np.diff(stack) != 0
    if is_after_last_step:
        moved |= printed | elsewhere
    # Another program's heartbeats may lack `moving`. Then new output counts, and a new stack in a long phase.
    if (unknown := np.isnan(moving[1:])).any():
        phases = np.array([proc.places[int(index)][0] or "" for index in stack[1:]])
        active = printed | (np.isin(phases, list(LONG_PHASES)) & elsewhere)
        moved |= unknown & ((np.diff(collectives) > 0) | active | (phases == "compile"))
    return float(times[1:][moved][-1]) + proc.clock_offset if moved.any() else -math.inf
