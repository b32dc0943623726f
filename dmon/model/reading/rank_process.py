"""One rank in one attempt under the harness: its start, its heartbeats and its end."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from dmon.model.reading.columns import Columns
from dmon.model.reading.profile_track import PROFILE_BYTES, ProfileTrack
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

# A heartbeat's columns. PLACE indexes `RankProcess.places`, NEXT_S is how long the next beat may take beyond
# the usual, and REPEATED_S for how long it was repeated by beats that have been dropped.
BEAT_STEP, BEAT_TIME, COLLECTIVES, OUT_BYTES, MOVING, PLACE, NEXT_S, REPEATED_S = range(8)
# A heartbeat's phase, stack, GPU state, waiting stack and activity, and the first line that has them.
Place: TypeAlias = tuple[str | None, str | None, str | None, str | None, str | None, int]
# About what these take in memory: a place without its stacks, and a record other than a profile.
PLACE_BYTES, RECORD_BYTES = 200, 400
# When records are thinned, this many of the first and of the last of each kind stay.
RECORDS_KEPT = 8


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
    beats: Columns = field(default_factory=lambda: Columns(REPEATED_S + 1))
    places: list[Place] = field(default_factory=list)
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
    # What its heartbeats took after they were last thinned, and up to which time that was done.
    thinned_bytes: int = 0
    thinned_until: float = -math.inf
    _place_bytes: int = 0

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

    @property
    def beat_bytes(self) -> int:
        return self.beats.data.nbytes + self._place_bytes

    @property
    def record_bytes(self) -> int:
        count = len(self.checkpoints) + sum(map(len, self._repeated_records))
        return count * RECORD_BYTES + len(self.profile.records) * PROFILE_BYTES

    @property
    def _repeated_records(self) -> tuple[list[Any], ...]:
        return self.nonfinite, self.notes, self.memory, self.profile.recompiled

    def add_beats(self, beats: list[Beat]) -> None:
        rows: list[tuple[float | None, ...]] = []
        for beat in beats:
            if beat.same and (rows or len(self.beats)):
                before = rows[-1] if rows else self.beats.data[:, -1].tolist()
                rows.append((beat.step, beat.time, *before[COLLECTIVES:]))
                continue
            place = beat.phase, beat.stack, beat.gpu_state, beat.wait_stack, beat.activity
            if not self.places or self.places[-1][:-1] != place:
                self._add_place(beat)
            numbers = beat.step, beat.time, beat.collectives, beat.out_bytes, beat.moving
            rows.append((*numbers, len(self.places) - 1, beat.next_s or 0.0, 0.0))
        self.beats.append(np.array(rows, dtype=np.float64).T)

    def _add_place(self, beat: Beat) -> None:
        stack, wait_stack = _shared(beat.stack), _shared(beat.wait_stack)
        self.places.append((beat.phase, stack, beat.gpu_state, wait_stack, beat.activity, beat.line))
        pairs = (stack, beat.stack), (wait_stack, beat.wait_stack)
        self._place_bytes += PLACE_BYTES + sum([len(own) for held, own in pairs if own and held is own])

    def keep_beats(self, beats: Floats) -> None:
        """Hold only these, and the places that they name."""
        used, numbers = np.unique(beats[PLACE], return_inverse=True)
        self.places, beats[PLACE] = [self.places[int(each)] for each in used], numbers
        # The next heartbeat is compared with the last place.
        self.places.append(self.places[numbers[-1]])
        beats[PLACE, beats[PLACE] == numbers[-1]] = len(self.places) - 1
        self.beats.keep(beats)
        stacks = {text for place in self.places for text in (place[1], place[3]) if text}
        self._place_bytes = len(self.places) * PLACE_BYTES + sum(map(len, stacks))
        self.thinned_bytes = self.beat_bytes

    def thin_records(self, share: float, saves: set[tuple[int, bool | None, bool | None]]) -> bool:
        """`saves` has the step, `weights` and `finite` of the checkpoints that another rank keeps."""
        before = self.record_bytes
        self.profile.shrink(share)
        for records in self._repeated_records:
            kept = max(int(share * len(records) / 2), RECORDS_KEPT)
            del records[kept:-kept]
        # A rank's save ends the alert on its failed one.
        if saves and not self.failed_checkpoints:
            old = self.checkpoints[:-RECORDS_KEPT]
            own = [each for each in old if (each.step, each.weights, each.finite) not in saves]
            self.checkpoints[: len(old)] = own
        return self.record_bytes < before

    def beats_until(self, time: float) -> Floats:
        if time == math.inf:
            return self.beats.data
        time -= self.clock_offset
        beats = self.beats.data[:, : bisect_right(self.beats.data[BEAT_TIME], time)]
        if beats.size and beats[REPEATED_S, -1]:
            # One of those that were dropped came at about this time.
            beats = np.column_stack([beats, beats[:, -1]])
            beats[BEAT_TIME, -1] = time
        return beats

    def last_beat(self, time: float) -> LastBeat | None:
        """The latest heartbeat by this time. Both times are on the run's clock."""
        beats = self.beats_until(time)
        if not beats.size:
            return None
        step, when, collectives, _, _, place, next_s, _ = beats[:, -1].tolist()
        count = None if math.isnan(collectives) else int(collectives)
        return LastBeat(when + self.clock_offset, step, next_s, count, *self.places[int(place)])

    def end_by(self, time: float) -> End | None:
        return self.end if self.ended <= time else None


def late_s(beats: Floats) -> Floats:
    """The pause after each of these heartbeats but the last, less what that beat has announced."""
    late: Floats = np.diff(beats[BEAT_TIME]) - beats[NEXT_S, :-1] - beats[REPEATED_S, :-1]
    return late


@lru_cache(maxsize=1024)
def _shared(stack: str | None) -> str | None:
    """The first copy that was seen of it. Ranks stand in the same few places, again and again."""
    return stack
