"""One metric's readings, and whether two files hold copies of the same ones."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parsers.events import Floats

# Two jobs of a sweep often share a first loss, but not this many different ones and all that follow.
MIN_EQUAL = 3
# A progress bar may show a stale loss now and then.
MIN_EQUAL_SHARE = 0.9
# TensorBoard stores float32, which has seven digits.
_FLOAT32, _MAX_DIGITS = 1e-6, 8
# These few readings show to how many digits a series was rounded, and where a copy of it begins.
_SAMPLE, _RUN_OF_VALUES = 64, 8


@dataclass(frozen=True, eq=False)
class Series:
    """Readings in order of step. A time that the file does not give is NaN."""

    steps: Floats
    times: Floats
    values: Floats

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: slice | np.ndarray) -> "Series":
        return Series(self.steps[rows], self.times[rows], self.values[rows])

    def shifted(self, steps: float) -> "Series":
        return Series(self.steps + steps, self.times, self.values) if steps else self

    def then(self, later: "Series") -> "Series":
        """The later readings replace these from their first step on."""
        kept = self[: int(self.steps.searchsorted(later.steps[0]))] if len(later) else self
        columns = zip(
            (kept.steps, kept.times, kept.values), (later.steps, later.times, later.values), strict=True
        )
        return Series(*map(np.concatenate, columns))

    @cached_property
    def first(self) -> float:
        return float(self.steps[0])

    @cached_property
    def last(self) -> float:
        return float(self.steps[-1])

    @cached_property
    def stride(self) -> float:
        """The usual number of steps between two readings, or 0 for a single one."""
        return middle(np.diff(self.steps[-_SAMPLE:])) if len(self) > 1 else 0.0

    @cached_property
    def begins_late(self) -> bool:
        """Whether its first reading is not that of a job which starts from step 0."""
        return len(self) > 0 and self.first > 2 * self.stride + 1

    @cached_property
    def timed(self) -> bool:
        return len(self) > 0 and bool(np.isfinite(self.times[[0, -1]]).all())

    @cached_property
    def rounding(self) -> Floats:
        """How far each value may be from the true one. A log prints fixed decimals, or fixed digits."""
        with np.errstate(all="ignore"):
            size = np.nan_to_num(np.abs(self.values), posinf=0)
            power = 10 ** np.floor(np.log10(np.maximum(size, 1e-30)))
            sample = slice(None, None, len(self) // _SAMPLE + 1)
            place = np.maximum(_last_place(size[sample]), _last_place((size / power)[sample]) * power)
        rounding: Floats = place / 2 + size * _FLOAT32
        return rounding


NO_READINGS = Series(*np.empty((3, 0)))


def middle(values: Floats) -> float:
    """The lower median. NumPy's imports masked arrays, which delays the first frame."""
    return float(np.sort(values)[(len(values) - 1) // 2])


def common_rows(one: Series, other: Series, shift: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each whose steps the other has too, once `shift` is added to the second's."""
    steps = other.steps + shift
    rows = one.steps.searchsorted(steps)
    found = np.flatnonzero(one.steps.take(rows, mode="clip") == steps) if len(one) else rows[:0]
    return rows[found], found


def equal_readings(one: Series, other: Series, shift: float = 0) -> int | None:
    """How many different values the two have in common at the same steps. None if they disagree."""
    return _equal_values(one, other, *common_rows(one, other, shift))


def place_by_values(unnumbered: Series, other: Series) -> int | None:
    """For a log that prints no step: the row of `other` at which its first value stands."""
    if min(len(unnumbered), len(other)) < MIN_EQUAL:
        return None
    near = np.abs(other.values - unnumbered.values[0]) <= np.maximum(other.rounding, unnumbered.rounding[0])
    for start in np.flatnonzero(near)[:_SAMPLE].tolist():
        rows = np.arange(min(len(unnumbered), len(other) - start, _RUN_OF_VALUES))
        if (_equal_values(unnumbered, other, rows, rows + start) or 0) >= MIN_EQUAL:
            return int(start)
    return None


def equal_in_order(unnumbered: Series, other: Series, start: int) -> int | None:
    """As `equal_readings`, where the first's values are the second's from this row on."""
    rows = np.arange(min(len(unnumbered), len(other) - start))
    return _equal_values(unnumbered, other, rows, rows + start)


def _equal_values(one: Series, other: Series, rows: np.ndarray, other_rows: np.ndarray) -> int | None:
    if not len(rows):
        return 0
    ours, theirs = one.values[rows], other.values[other_rows]
    with np.errstate(all="ignore"):
        equal = np.abs(ours - theirs) <= np.maximum(one.rounding[rows], other.rounding[other_rows])
    agrees = equal | ~(np.isfinite(ours) | np.isfinite(theirs))
    # Jobs that were equal through their warm-up differ at the end.
    if agrees.mean() < MIN_EQUAL_SHARE or not agrees[-2:].any():
        return None
    return len(set(ours[equal][:: len(rows) // 1000 + 1].tolist()))


def _last_place(values: Floats) -> float:
    """The value of the last decimal that any of them uses."""
    scaled = values * 10.0 ** np.arange(_MAX_DIGITS)[:, np.newaxis]
    is_whole = (np.abs(scaled - scaled.round()) < 1e-6).all(axis=1)
    return 10.0 ** -int(is_whole.argmax()) if is_whole.any() else 0.0
