"""Follows a job that trains several times over, as for each fold or trial."""


class Parts:
    """A log that opens with a later part, and has no other, is one task of a job array."""

    def __init__(self) -> None:
        self._current: int | None = None
        self._first, self._count = 1, 0
        self._is_series = False
        # The number of losses before the current part.
        self._began = 0

    def note(self, part: int, count: int, readings: int) -> None:
        """`count` is 0 where the line gives none. `readings` is the number of losses so far."""
        if part != self._current and part <= (count or part):
            self._is_series |= part <= 1 or self._current is not None
            self._current, self._began, self._first = part, readings, min(self._first, part)
        if part == self._current:
            self._count = count or self._count

    def remain(self, readings: int) -> bool:
        if self._current is None or not self._is_series or self._count < 2:
            return False
        return self._current - self._first + 1 < self._count or readings == self._began

    def may_remain(self, readings: int) -> bool:
        return self._is_series and (not self._count or self.remain(readings))
