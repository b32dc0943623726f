"""Leaves out the loss of -1 that the earlier stages of a pipeline print, which have no loss."""

import numpy as np

from parsers import names
from parsers.events import FIRST_VALUE, Readings

_PLACEHOLDER = -1.0


class PlaceholderFilter:
    """A loss of exactly -1 is real only after another negative one, as with a cosine loss."""

    def __init__(self) -> None:
        self._last: dict[int | None, float] = {}

    def filter(self, readings: Readings) -> list[Readings]:
        if names.LOSS not in readings.names:
            return [readings]
        rank, rows = readings.rank, readings.rows
        column = FIRST_VALUE + readings.names.index(names.LOSS)
        losses, before = rows[:, column], self._last.get(rank or 0, 0.0)
        is_other = losses != _PLACEHOLDER
        if is_other.all():
            self._last[rank or 0] = float(losses[-1])
            return [readings]
        # For each row, the latest loss that is not -1.
        latest = np.append(before, losses[is_other])[np.cumsum(is_other)]
        self._last[rank or 0] = float(latest[-1])
        kept = rows[is_other | (latest < 0)][:, [*range(FIRST_VALUE), column]]
        others = tuple(name for name in readings.names if name != names.LOSS)
        parts = [Readings(rank, others, np.delete(rows, column, axis=1)), Readings(rank, (names.LOSS,), kept)]
        return [part for part in parts if part.names and len(part.rows)]
