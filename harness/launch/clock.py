"""The time by which a launcher keeps its deadlines."""

import time
from collections.abc import Callable

# A longer gap between two ticks means that the job was suspended, which counts towards no time limit.
MAX_GAP_S = 2.0


class Clock:
    """`now` is the seconds since the attempt began, as of the last tick."""

    def __init__(self, source: Callable[[], float] = time.monotonic) -> None:
        self._source, self._ticked_at, self.now = source, source(), 0.0

    def tick(self) -> None:
        before, self._ticked_at = self._ticked_at, self._source()
        self.now += min(self._ticked_at - before, MAX_GAP_S)
