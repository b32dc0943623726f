"""Moments of a run, and the timeline along which a replay moves."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmon.model.attempt import Attempt
from dmon.model.run import Run
from parsers.events import TIME, Floats


@dataclass(frozen=True)
class Moment:
    """A point in a run's history: earlier attempts count whole, and this one up to the step and the time."""

    attempt: float = math.inf
    step: float = math.inf
    # On the run's clock. It stays infinite for a log without times.
    time: float = math.inf

    def step_in(self, attempt: Attempt) -> float:
        return self.step if attempt.number == self.attempt else math.inf


LATEST = Moment()


class AttemptSpan(NamedTuple):
    """An attempt's part of a timeline: the position where it begins, its steps, and their times if known."""

    attempt: int
    start: float
    steps: Floats
    times: Floats | None


@dataclass(frozen=True)
class Timeline:
    """A run's history as one axis. Positions are Unix times, or count readings in a log without times."""

    timed: bool
    start: float
    end: float
    spans: tuple[AttemptSpan, ...]

    @staticmethod
    def of(run: Run) -> "Timeline":
        curves = [(attempt, attempt.progress) for attempt in run.attempts]
        timed = math.isfinite(run.last_time) and all(curve.timed for _, curve in curves if len(curve))
        spans: list[AttemptSpan] = []
        count = 0
        for attempt, curve in curves:
            if not timed:
                spans.append(AttemptSpan(attempt.number, count, curve.step, None))
                count += len(curve)
            elif times := [proc.began for proc in attempt.procs.values()] + curve.time[:1].tolist():
                spans.append(AttemptSpan(attempt.number, min(times), curve.step, curve.time))
        if not timed:
            return Timeline(False, 0, max(count - 1, 0), tuple(spans))
        start = min((span.start for span in spans), default=run.last_time)
        return Timeline(True, start, max(run.last_time, start), tuple(spans))

    def moment(self, position: float) -> Moment:
        if position >= self.end or not self.spans:
            return LATEST
        begun = [span for span in self.spans if span.start <= position]
        number, begins, steps, _ = begun[-1] if begun else self.spans[0]
        if self.timed:
            return Moment(number, time=position)
        return Moment(number, float(steps[min(int(position - begins), len(steps) - 1)]) if len(steps) else -1)

    def position_at(self, moment: Moment) -> float:
        if moment == LATEST:
            return self.end
        return moment.time if self.timed else self.position_of(moment.step, moment.attempt)

    def position_of(self, step: float, attempt: float | None = None) -> float:
        """Where a step was first reached in an attempt, by default the last one that ran it."""
        spans = [span for span in self.spans if len(span.steps) and attempt in (None, span.attempt)]
        if not spans:
            return self.start
        _, begins, steps, times = next((span for span in reversed(spans) if span.steps[0] <= step), spans[0])
        row = min(int(steps.searchsorted(step)), len(steps) - 1)
        return begins + row if times is None else float(times[row])

    def stepped(self, position: float, by: int) -> float:
        """The position this many readings later or earlier, after all ranks have reported that reading."""
        if not self.timed:
            return min(max(math.floor(position) + by, self.start), self.end)
        times = np.concatenate([np.empty(0), *(times for *_, times in self.spans if times is not None)])
        row = int(times.searchsorted(position, "right")) - 1 + by
        if row < 0:
            return self.start
        return self.end if row + 1 >= len(times) else float(np.nextafter(times[row + 1], -np.inf))


def moment_at_step(run: Run, step: float) -> Moment:
    """When the last rank had reported this step, in the attempt whose reading of it was kept."""
    attempts = [(attempt, curve) for attempt in run.attempts if len(curve := attempt.progress)]
    if not attempts or step > attempts[-1][1].step[-1]:
        return LATEST
    attempt, curve = next((pair for pair in reversed(attempts) if pair[1].step[0] <= step), attempts[0])
    if not curve.timed:
        return Moment(attempt.number, step)
    times = [proc.began for proc in attempt.procs.values()] + curve.until(step, math.inf).time[-1:].tolist()
    for tables in attempt.tables.values():
        for table in tables:
            if table.timed and (rows := table.rows_until(step, math.inf)):
                times.append(float(table.data[TIME, rows - 1]) + table.clock_offset)
    # A microsecond later, so that taking a host's offset off again never drops the row itself.
    return Moment(attempt.number, step, max(times, default=float(curve.time[0])) + 1e-6)
