"""Finds a second loop that prints like the training loop, as an evaluation that shares its code does."""

from parsers.text.series.state import NeedsReparse, ReaderState

# Epochs vary a little in length. A loop that is shorter than this share of the longest is another loop.
_SHORTER = 0.6
# Each has the file read again.
_MAX_SIDE_LOOPS = 4


class LoopTotals:
    """A short loop is no part of the curve if the long one comes back after it, unlike a later stage."""

    def __init__(self, state: ReaderState) -> None:
        self._state = state
        self._longest, self._launches = 0.0, 0
        self._first = 0.0
        self._short: float | None = None

    def note(self, total: float) -> None:
        """Take the total beside a loss's counter."""
        side = self._state.learned.side_totals
        if self._launches != self._state.launches:
            self._longest, self._launches, self._short = 0.0, self._state.launches, None
        self._first = self._first or total
        # If the short loop came first, either may be the training.
        if total < _SHORTER * self._longest and total != self._first:
            self._short = self._short or total
        elif self._short and total == self._longest and len(side) < _MAX_SIDE_LOOPS:
            side.add(self._short)
            raise NeedsReparse
        else:
            self._longest, self._short = total, None
