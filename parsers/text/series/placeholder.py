"""Leaves out the constant negative loss that the earlier stages of a pipeline print, which have no loss."""

import numpy as np

from parsers import names
from parsers.events import FIRST_VALUE, Floats, Readings
from parsers.text.series.state import LearnedFormat, NeedsReparse

_PLACEHOLDER = -1.0


class PlaceholderFilter:
    """The placeholder is -1 or its sum over microbatches: a whole number, and a rank's only negative loss.

    A loss of exactly -1 is real only after another negative one, as with a cosine loss.
    """

    def __init__(self, learned: LearnedFormat) -> None:
        self._learned = learned
        self._placeholders: dict[int, float] = {}
        self._last: dict[int | None, float] = {}

    def filter(self, readings: Readings) -> list[Readings]:
        if names.LOSS not in readings.names:
            return [readings]
        rank, rows = readings.rank, readings.rows
        column = FIRST_VALUE + readings.names.index(names.LOSS)
        losses, before = rows[:, column], self._last.get(rank or 0, 0.0)
        is_other = losses != self._placeholder(rank or 0, losses)
        if is_other.all():
            self._last[rank or 0] = float(losses[-1])
            return [readings]
        # For each row, the latest loss that is not the placeholder.
        latest = np.append(before, losses[is_other])[np.cumsum(is_other)]
        self._last[rank or 0] = float(latest[-1])
        kept = rows[is_other | (latest < 0)][:, [*range(FIRST_VALUE), column]]
        others = tuple(name for name in readings.names if name != names.LOSS)
        parts = [Readings(rank, others, np.delete(rows, column, axis=1)), Readings(rank, (names.LOSS,), kept)]
        return [part for part in parts if part.names and len(part.rows)]

    def _placeholder(self, rank: int, losses: Floats) -> float:
        negative = losses[(losses < 0) & (losses > -np.inf)]
        if not len(negative) or self._learned.loss_is_negative:
            return _PLACEHOLDER
        first = float(negative[0])
        value = self._placeholders.setdefault(rank, first if first.is_integer() else _PLACEHOLDER)
        if value != _PLACEHOLDER and (negative != value).any():
            self._learned.loss_is_negative = True
            raise NeedsReparse
        return value
