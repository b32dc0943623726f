"""Takes the jumps of a writer's clock out of the times in its log, so that they only rise."""

import math
from bisect import bisect_right
from collections.abc import Hashable
from itertools import pairwise

import numpy as np

from parsers.events import LINE, TIME, Beat, Event, Floats, Readings, Record, Start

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
        if not self.shift_s and self._takes_rising_times(events):
            return
        starts = [index for index, event in enumerate(events) if isinstance(event, Start)]
        for first, end in pairwise([0, *starts, len(events)]):
            if first < end and isinstance(start := events[first], Start):
                self.shift_s *= start.host == self._host
                self._host, self._last = start.host, {}
            if self._host is not None:
                self._correct_attempt(events[first:end])

    def _takes_rising_times(self, events: list[Event]) -> bool:
        """The usual case, which is met once a second for each rank."""
        if self._host is None:
            return Start not in map(type, events)
        last = self._last.copy()
        for event in events:
            kind: Hashable
            if type(event) is Beat:
                kind, first, latest = Beat, event.time, event.time
            elif type(event) is Readings and len(rows := event.rows):
                if len(rows) > 1 and _falls(rows[:, TIME]):
                    return False
                kind, first, latest = event.names, rows.item(0, TIME), rows.item(-1, TIME)
            elif type(event) is Start:
                return False
            else:
                continue
            if first < last.get(kind, first) - MIN_JUMP_S:
                return False
            last[kind] = latest
        self._last = last
        return True

    def _correct_attempt(self, events: list[Event]) -> None:
        tables = [event for event in events if isinstance(event, Readings) and len(event.rows)]
        series: dict[Hashable, Floats] = {table.names: table.rows[:, [LINE, TIME]] for table in tables}
        if beats := [(event.line, event.time) for event in events if isinstance(event, Beat)]:
            series[Beat] = np.array(beats)
        lines, shifts = self._find_jumps(series)
        if any(shifts):
            self.has_corrected = True
            for table in tables:
                table.rows[:, TIME] += np.take(shifts, np.searchsorted(lines, table.rows[:, LINE], "right"))
            for event in events:
                if isinstance(event, Record):
                    event.time += shifts[bisect_right(lines, event.line)]

    def _find_jumps(self, series: dict[Hashable, Floats]) -> tuple[list[float], list[float]]:
        """The lines at which the clock has gone back, and the shift before the first and from each on."""
        lines, shifts, last = list[float](), [self.shift_s], self._last
        if any(self._goes_back(kind, rows[:, 1]) for kind, rows in series.items()):
            rows = ((line, time, kind) for kind, its in series.items() for line, time in its.tolist())
            for line, time, kind in sorted(rows, key=lambda row: row[0]):
                if (back_s := last.get(kind, -math.inf) - (time + self.shift_s)) > MIN_JUMP_S:
                    self.shift_s += back_s
                    lines.append(line)
                    shifts.append(self.shift_s)
                last[kind] = time + self.shift_s
        else:
            last.update({kind: float(rows[-1, 1]) + self.shift_s for kind, rows in series.items()})
        return lines, shifts

    def _goes_back(self, kind: Hashable, times: Floats) -> bool:
        if times[0] + self.shift_s < self._last.get(kind, -math.inf) - MIN_JUMP_S:
            return True
        return len(times) > 1 and _falls(times)


def _falls(times: Floats) -> bool:
    return bool((times[1:] - times[:-1]).min() < -MIN_JUMP_S)
