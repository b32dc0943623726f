"""A metric over steps, with the minimum, mean and maximum over the ranks that report it."""

import math
from dataclasses import dataclass

import numpy as np

from parsers.events import STEP, TIME
from parsers.events import Floats as Floats

# A curve's columns, after STEP and TIME.
MEAN, LOW, HIGH, COUNT, LOW_RANK, HIGH_RANK = range(2, 8)
WIDTH = 8
# Current figures are taken over this many steps, so that one odd step does not move them.
RECENT_STEPS = 10


@dataclass(frozen=True)
class Summary:
    """The count, the first and last values, and the extremes of a series."""

    points: int
    first: float
    last: float
    min: float
    max: float

    @staticmethod
    def of(values: Floats) -> "Summary | None":
        if not len(values):
            return None
        extremes = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        return Summary(len(values), float(values[0]), float(values[-1]), *extremes)

    def followed_by(self, later: "Summary | None") -> "Summary":
        if later is None:
            return self
        extremes = float(np.fmin(self.min, later.min)), float(np.fmax(self.max, later.max))
        return Summary(self.points + later.points, self.first, later.last, *extremes)


@dataclass(frozen=True, eq=False)
class Curve:
    """One entry for each step. Its time is when the first rank reported it, or NaN."""

    step: Floats
    time: Floats
    mean: Floats
    low: Floats
    high: Floats
    # How many ranks reported, and which gave the lowest and the highest value.
    count: Floats
    low_rank: Floats
    high_rank: Floats

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, rows: slice | np.ndarray) -> "Curve":
        return Curve(*(column[rows] for column in self.columns))

    @property
    def columns(self) -> tuple[Floats, ...]:
        return self.step, self.time, self.mean, self.low, self.high, self.count, self.low_rank, self.high_rank

    @property
    def last(self) -> float | None:
        return float(self.mean[-1]) if len(self) else None

    @property
    def timed(self) -> bool:
        return len(self) > 0 and bool(np.isfinite(self.time[0]) and np.isfinite(self.time[-1]))

    @property
    def mean_of_others(self) -> Floats:
        """At each step, the mean over all ranks but the one with the highest value."""
        return (self.mean * self.count - self.high) / np.maximum(self.count - 1, 1)

    @property
    def recent(self) -> float | None:
        """The median of the last few steps, which one step with an evaluation in it does not move."""
        return finite_median(self.mean[-RECENT_STEPS:].tolist())

    def before(self, step: float) -> "Curve":
        return self[: int(self.step.searchsorted(step))]

    def between(self, first: float, end: float) -> "Curve":
        return self[slice(*self.step.searchsorted([first, end]))]

    def until(self, step: float, time: float) -> "Curve":
        count = int(self.step.searchsorted(step, "right"))
        if time != np.inf and self.timed:
            count = min(count, int(self.time.searchsorted(time, "right")))
        return self if count == len(self) else self[:count]

    def scaled(self, factor: float) -> "Curve":
        """The mean times a factor. The ranks' spread says nothing of such a total, so it is dropped."""
        return single(self.step, self.time, self.mean * factor)


EMPTY_CURVE = Curve(*np.empty((WIDTH, 0)))


def single(step: Floats, time: Floats, values: Floats, rank: int = 0) -> Curve:
    """One rank's curve, which copies nothing."""
    ones, ranks = np.broadcast_to(1.0, step.shape), np.broadcast_to(float(rank), step.shape)
    return Curve(step, time, values, values, values, ones, ranks, ranks)


def joined(curves: list[Curve]) -> Curve:
    curves = [curve for curve in curves if len(curve)]
    if len(curves) < 2:
        return curves[0] if curves else EMPTY_CURVE
    return Curve(*map(np.concatenate, zip(*(curve.columns for curve in curves), strict=True)))


def pooled(entries: Curve) -> Floats:
    """The columns of a curve in which the entries that share a step have become one."""
    # Not np.unique, which imports masked arrays and so delays the first frame.
    steps = np.sort(entries.step)
    steps = steps[np.diff(steps, prepend=np.nan) != 0]
    place = steps.searchsorted(entries.step)
    block = np.empty((WIDTH, len(steps)))
    block[STEP], block[TIME], block[LOW], block[HIGH] = steps, np.inf, np.inf, -np.inf
    block[LOW_RANK:] = np.nan
    with np.errstate(invalid="ignore", over="ignore"):
        np.minimum.at(block[TIME], place, entries.time)
        block[COUNT] = np.bincount(place, entries.count, len(steps))
        block[MEAN] = np.bincount(place, entries.mean * entries.count, len(steps)) / block[COUNT]
        np.minimum.at(block[LOW], place, entries.low)
        np.maximum.at(block[HIGH], place, entries.high)
    lowest, highest = entries.low == block[LOW][place], entries.high == block[HIGH][place]
    # The highest rank is named in a tie, in whatever order the entries came.
    np.fmax.at(block[LOW_RANK], place[lowest], entries.low_rank[lowest])
    np.fmax.at(block[HIGH_RANK], place[highest], entries.high_rank[highest])
    return block


def finite_median(values: list[float]) -> float | None:
    """For a handful of numbers. NumPy's costs ten times as much, and its imports delay the first frame."""
    values = sorted(filter(math.isfinite, values))
    return (values[len(values) // 2] + values[(len(values) - 1) // 2]) / 2 if values else None
