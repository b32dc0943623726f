"""One rank in one attempt under the harness: its start, its heartbeats and its end."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field

import numpy as np

from dmon.model.reading.columns import Columns
from dmon.model.reading.profile_track import ProfileTrack
from parsers.events import (
    Beat,
    Checkpoint,
    CheckpointFailed,
    CheckpointMoved,
    End,
    Floats,
    Info,
    Memory,
    NonFinite,
    Note,
    Start,
)

# A heartbeat's columns. PLACE indexes `RankProcess.stacks`, and NEXT_S is how long the next beat may take
# beyond the usual.
BEAT_STEP, BEAT_TIME, COLLECTIVES, OUT_BYTES, MOVING, PLACE, NEXT_S = range(7)
# Heartbeats decide a verdict only once a step has lasted somewhat longer than this.
PAUSE_S = 10.0


@dataclass(frozen=True)
class LastBeat:
    """A rank's latest heartbeat at some moment."""

    time: float
    step: float
    next_s: float
    collectives: int | None
    phase: str | None
    stack: str | None
    gpu_state: str | None
    wait_stack: str | None
    activity: str | None
    # The first line of the log that has these five.
    line: int


@dataclass(eq=False)
class RankProcess:
    """The records of one rank's process, other than its readings."""

    path: str
    attempt: int
    start: Start
    # The rank's `info` records and its start record, merged.
    info: Info
    beats: Columns = field(default_factory=lambda: Columns(NEXT_S + 1))
    stacks: list[tuple[str | None, str | None, str | None, str | None, str | None, int]] = field(
        default_factory=list
    )
    checkpoints: list[Checkpoint] = field(default_factory=list)
    failed_checkpoints: list[CheckpointFailed] = field(default_factory=list)
    moves: list[CheckpointMoved] = field(default_factory=list)
    nonfinite: list[NonFinite] = field(default_factory=list)
    unfinished: NonFinite | None = None
    notes: list[Note] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)
    profile: ProfileTrack = field(default_factory=ProfileTrack)
    end: End | None = None
    # False once the rank has started again.
    is_last: bool = True
    # Seconds to add to this rank's times to get the run's clock.
    clock_offset: float = 0.0
    _beats_after_thinning: int = 0

    @property
    def rank(self) -> int:
        return self.start.rank

    @property
    def host(self) -> str:
        return self.start.host

    @property
    def began(self) -> float:
        return self.start.time + self.clock_offset

    @property
    def ended(self) -> float:
        """The time of its end record on the run's clock, or infinity."""
        return self.end.time + self.clock_offset if self.end else math.inf

    def add_beats(self, beats: list[Beat]) -> None:
        rows: list[tuple[float | None, ...]] = []
        for beat in beats:
            if beat.same and (rows or len(self.beats)):
                before = rows[-1] if rows else self.beats.data[:, -1].tolist()
                rows.append((beat.step, beat.time, *before[COLLECTIVES:]))
                continue
            place = beat.phase, beat.stack, beat.gpu_state, beat.wait_stack, beat.activity
            if not self.stacks or self.stacks[-1][:-1] != place:
                self.stacks.append((*place, beat.line))
            stack, next_s = len(self.stacks) - 1, beat.next_s or 0.0
            rows.append((beat.step, beat.time, beat.collectives, beat.out_bytes, beat.moving, stack, next_s))
        self.beats.append(np.array(rows, dtype=np.float64).T)

    def thin_beats(self, newest: int) -> bool:
        """Of all but the newest, keep those of long pauses, so that a replay still finds each hang."""
        if len(self.beats) < 2 * max(newest, self._beats_after_thinning):
            return False
        steps, times = self.beats.data[:COLLECTIVES]
        firsts = np.flatnonzero(np.diff(steps, prepend=np.nan))
        counts = np.diff(firsts, append=len(steps))
        kept = np.repeat(times[firsts + counts - 1] - times[firsts] >= PAUSE_S, counts)
        kept[-newest:] = True
        kept[0] |= bool(self.start.log_every)
        before_pauses = np.flatnonzero(late_s(self.beats.data) >= PAUSE_S)
        kept[before_pauses] = kept[before_pauses + 1] = True
        # The beats that are dropped must not look like beats that never came.
        rows, next_s = np.flatnonzero(kept), self.beats.data[NEXT_S]
        before_next = rows[1:] - 1
        next_s[rows[:-1]] = times[before_next] - times[rows[:-1]] + next_s[before_next]
        self.beats.keep(self.beats.data[:, kept])
        self._beats_after_thinning = len(self.beats)
        return not kept.all()

    def beats_until(self, time: float) -> Floats:
        if time == math.inf:
            return self.beats.data
        return self.beats.data[:, : bisect_right(self.beats.data[BEAT_TIME], time - self.clock_offset)]

    def last_beat(self, time: float) -> LastBeat | None:
        """The latest heartbeat by this time. Both times are on the run's clock."""
        beats = self.beats_until(time)
        if not beats.size:
            return None
        step, when, collectives, _, _, stack, next_s = beats[:, -1].tolist()
        count = None if math.isnan(collectives) else int(collectives)
        return LastBeat(when + self.clock_offset, step, next_s, count, *self.stacks[int(stack)])

    def end_by(self, time: float) -> End | None:
        return self.end if self.ended <= time else None


def late_s(beats: Floats) -> Floats:
    """The pause after each of these heartbeats but the last, less what that beat has announced."""
    late: Floats = np.diff(beats[BEAT_TIME]) - beats[NEXT_S, :-1]
    return late
