"""Thins a rank's heartbeats while it makes progress, and shortens them while it stands still.

A beat that may be followed by none for a while says so in `next_s`. The last beat with progress is always
written before one without, so a reader learns when the rank stopped just as it does from every beat.
"""

import math
from collections import deque

from harness.jsonl.writer import Record

# dmon takes a rank for lost 15 s after its next beat was due, which must be within the 60 s that make a hang.
MAX_EVERY_S = 44
# The heartbeat's own interval, and the most that it takes on a rank whose threads all run.
BEAT_S, LONGEST_BEAT_S = 2, 4.0
# A rank stands still after this long without progress: if its step is overdue, and if it is not.
STILL_S, STILL_IN_STEP_S = 5.0, 30.0
# The last beats before a rank's end tell where in its output to look for an error.
BEFORE_END = 3
# A full disk may have lost the beat that others repeat, so it is written again this often.
WHOLE_EVERY_S = 300


class BeatThinner:
    """Gives out a beat when the rank begins to do something else, and otherwise one in `every`."""

    def __init__(self, every: int) -> None:
        self._every_s = min(every * BEAT_S, MAX_EVERY_S)
        self._written: Record = {"time": -math.inf}
        self._previous: Record = {}
        self._doing: object = None
        # Of the beats since the one that was last written: the latest with progress, and the latest few.
        self._moving: Record | None = None
        self._held: deque[Record] = deque(maxlen=BEFORE_END)
        self._moved_at = -math.inf
        self._step_given: int | None = None
        # For how long the rank has stood still, or 0.
        self.still_s = 0.0

    def feed(self, beat: Record) -> list[Record]:
        """The records to write, now that this beat has come."""
        previous, self._previous, now = self._previous or beat, beat, beat["time"]
        has_moved = beat["moving"] or beat["step"] != previous["step"]
        # After a pause the launcher may have logged a stall, which holds until the rank writes again.
        has_paused = not 0 <= now - previous["time"] < LONGEST_BEAT_S
        if has_moved or previous is beat or now < self._moved_at:
            self._moved_at = now
        # Only a beat whose step is overdue has a stack.
        is_overdue = beat["stack"] is not None
        is_still = now - self._moved_at >= (STILL_S if is_overdue else STILL_IN_STEP_S)
        self.still_s = now - self._moved_at if is_still else 0.0
        doing = has_paused, is_still, is_overdue and (beat["phase"], beat["activity"])
        is_due = now + 1.5 * BEAT_S - self._written["time"] > self._every_s
        if not (is_still or has_paused or is_due or doing != self._doing):
            self._held.append(beat)
            self._moving = beat if has_moved else self._moving
            return []
        records = [self._brief(self._moving)] if self._moving and not has_moved else []
        if not is_still:
            records.append(self._brief(beat))
        elif doing == self._doing and self._is_repeat(beat):
            records.append({name: beat[name] for name in ("event", "time", "step")} | {"same": True})
        else:
            records.append(beat)
        self._written, self._doing, self._moving, self._step_given = beat, doing, None, beat["step"]
        self._held.clear()
        return records

    def finish(self) -> list[Record]:
        held, self._held = self._held, deque(maxlen=BEFORE_END)
        return [self._brief(beat) for beat in held]

    def _is_repeat(self, beat: Record) -> bool:
        is_whole_due = beat["time"] // WHOLE_EVERY_S != self._written["time"] // WHOLE_EVERY_S
        return not is_whole_due and beat | {"time": 0} == self._written | {"time": 0}

    def _brief(self, beat: Record) -> Record:
        """Without what would be out of date long before the next beat."""
        names = ["event", "time", "step", "out_bytes"]
        # A new step shows progress by itself.
        names += ["moving"] * (beat["step"] == self._step_given)
        self._step_given = beat["step"]
        if beat["stack"] is not None:
            names += ["phase", "activity", "stack"] if beat["activity"] else ["phase"]
        return {name: beat[name] for name in names} | {"next_s": self._every_s}
