"""The readings that one rank logged together in one attempt."""

import math
from enum import Enum, auto
from functools import cache
from typing import TypeAlias

import numpy as np

from dmon.model.reading.columns import Columns
from parsers import names
from parsers.events import FIRST_VALUE, LINE, STEP, TIME, Floats


class Derived(Enum):
    """Metrics that dmon works out itself. They are not strings, so no name in a log clashes with them."""

    # Enum's own hash is written in Python, and these are looked up for every rank.
    __hash__ = object.__hash__

    # Every table has this one, whose value is the step itself.
    STEP = auto()
    TIME = auto()
    # One rank's count over its step time.
    TOKENS_PER_S = auto()
    SAMPLES_PER_S = auto()
    # The whole job's tokens so far.
    TOKENS_SEEN = auto()


Metric: TypeAlias = str | Derived
_COUNT_OF_RATE: dict[Metric, str] = {Derived.TOKENS_PER_S: names.TOKENS, Derived.SAMPLES_PER_S: names.SAMPLES}


class Table(Columns):
    """Rows in order of step, one for each step. The columns are those of `parsers.events.Readings`."""

    __slots__ = ("attempt", "clock_offset", "column_of", "names", "path", "rank", "timed")

    def __init__(self, path: str, attempt: int, rank: int, value_names: tuple[str, ...]) -> None:
        super().__init__(FIRST_VALUE + len(value_names))
        self.path, self.attempt, self.rank, self.names = path, attempt, rank, value_names
        self.column_of = _columns_of(value_names)
        self.timed = True
        # Seconds to add to this table's times to get the run's clock.
        self.clock_offset = 0.0

    def add(self, rows: Floats) -> float:
        """Take rows in the order they were logged; the last for a step wins. Returns their lowest step."""
        block = rows.T
        steps = block[STEP]
        self.timed = self.timed and not math.isnan(block[TIME].sum())
        rising = len(steps) == 1 or (steps[1:] > steps[:-1]).all()
        if rising and (not len(self) or steps[0] > self.data[STEP, -1]):
            self.append(block)
            return float(steps[0])
        lowest = float(steps.min())
        start = self.first_row_from(lowest)
        self.replace_from(start, last_for_each_step(np.concatenate([self.data[:, start:], block], axis=1)))
        return lowest

    def first_row_from(self, step: float) -> int:
        return int(self.data[STEP].searchsorted(step))

    def rows_until(self, step: float, time: float) -> int:
        """How many rows had been logged by this step and this time on the run's clock."""
        count = len(self) if step == np.inf else int(self.data[STEP].searchsorted(step, "right"))
        if time != np.inf and self.timed:
            count = min(count, int(self.data[TIME].searchsorted(time - self.clock_offset, "right")))
        return count

    def values(self, name: Metric, start: int, end: int) -> Floats:
        values: Floats = self.data[self.column_of[name], start:end]
        if name not in _COUNT_OF_RATE:
            return values
        seconds = self._step_seconds(start, end)
        return values / np.where(seconds > 0, seconds, np.nan)

    def times(self, start: int, end: int) -> Floats:
        """On the run's clock."""
        times: Floats = self.data[TIME, start:end]
        return times + self.clock_offset if self.clock_offset else times

    def series(self, name: Metric, start: int, end: int) -> Floats:
        """Four columns: step, time on the run's clock, line, value."""
        steps, _, lines = self.data[:FIRST_VALUE, start:end]
        return np.array([steps, self.times(start, end), lines, self.values(name, start, end)])

    def _step_seconds(self, start: int, end: int) -> Floats:
        if names.STEP_S in self.column_of:
            return self.values(names.STEP_S, start, end)
        steps, times = np.diff(self.data[:LINE, max(start - 1, 0) : end])
        seconds: Floats = times / steps
        return seconds if start or not end else np.concatenate([[np.nan], seconds])


def last_for_each_step(block: Floats) -> Floats:
    """The block in order of step, with only the last of the rows that share one."""
    block = block[:, block[STEP].argsort(kind="stable")]
    return block[:, np.append(block[STEP, 1:] != block[STEP, :-1], True)]


@cache
def _columns_of(value_names: tuple[str, ...]) -> dict[Metric, int]:
    """Shared by all tables with these names, which in a large job are thousands."""
    columns: dict[Metric, int] = {name: column for column, name in enumerate(value_names, FIRST_VALUE)}
    rates = {rate: columns[count] for rate, count in _COUNT_OF_RATE.items() if count in columns}
    return {**columns, **rates, Derived.STEP: STEP}
