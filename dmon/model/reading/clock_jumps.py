"""Takes the jumps of a writer's clock out of the times in its log, so that they only rise."""

import math
from bisect import bisect_right
from collections.abc import Hashable
from itertools import pairwise

import numpy as np

from parsers.events import LINE, TIME, Beat, Event, Readings, Record, Start

# Two threads may write their records this far out of order.
MIN_JUMP_S = 2.0


class ClockJumps:
    """The correction for one harness log. A clock that goes back shows in the log itself.

    One that goes forward shows only against other hosts, and `dmon.model.clocks` then changes `shift_s`.
    """

    def __init__(self) -> None:
        # Seconds to add to the times of the records that come next.
        self.shift_s = 0.0
        self.has_corrected = False
        self._host: str | None = None
        # The last corrected time of each kind of record. Kinds are not compared with each other, since on a
        # GPU a step is logged later than a heartbeat of the same time.
        self._last: dict[Hashable, float] = {}

    def shift_by(self, seconds: float) -> None:
        self.shift_s, self.has_corrected = self.shift_s + seconds, True
        self._last = {kind: time + seconds for kind, time in self._last.items()}

    def correct(self, events: list[Event]) -> None:
        """Changes the events' times in place."""
        starts = [index for index, event in enumerate(events) if isinstance(event, Start)]
        for first, end in pairwise([0, *starts, len(events)]):
            if first < end and isinstance(start := events[first], Start):
                self.shift_s *= start.host == self._host
                self._host, self._last = start.host, {}
            if self._host is not None:
                self._correct_attempt(events[first:end])

    def _correct_attempt(self, events: list[Event]) -> None:
        lines, shifts = ([], [self.shift_s]) if self._takes_rising_times(events) else self._find_jumps(events)
        if not any(shifts):
            return
        self.has_corrected = True
        for event in events:
            if isinstance(event, Readings):
                event.rows[:, TIME] += np.take(shifts, np.searchsorted(lines, event.rows[:, LINE], "right"))
            elif isinstance(event, Record):
                event.time += shifts[bisect_right(lines, event.line)]

    def _takes_rising_times(self, events: list[Event]) -> bool:
        """The usual case, which is met once a second for each rank."""
        last = self._last.copy()
        for event in events:
            kind: Hashable
            if type(event) is Beat:
                kind, first, latest = Beat, event.time, event.time
            elif type(event) is Readings and len(rows := event.rows):
                if len(times := rows[:, TIME]) > 1 and (times[:-1] - times[1:]).max() > MIN_JUMP_S:
                    return False
                kind, first, latest = event.names, rows.item(0, TIME), rows.item(-1, TIME)
            else:
                continue
            if first + self.shift_s < last.get(kind, -math.inf) - MIN_JUMP_S:
                return False
            last[kind] = latest + self.shift_s
        self._last = last
        return True

    def _find_jumps(self, events: list[Event]) -> tuple[list[float], list[float]]:
        """The lines at which the clock has gone back, and the shift before the first and from each on."""
        records: list[tuple[float, float, Hashable]] = []
        for event in events:
            if isinstance(event, Readings):
                records += [(line, time, event.names) for line, time in event.rows[:, [LINE, TIME]].tolist()]
            elif isinstance(event, Beat):
                records.append((event.line, event.time, Beat))
        lines, shifts = list[float](), [self.shift_s]
        for line, time, kind in sorted(records, key=lambda record: record[0]):
            if (back_s := self._last.get(kind, -math.inf) - (time + self.shift_s)) > MIN_JUMP_S:
                self.shift_s += back_s
                lines.append(line)
                shifts.append(self.shift_s)
            self._last[kind] = time + self.shift_s
        return lines, shifts
