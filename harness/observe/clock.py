"""Times a rank's work by the host's clock. On a GPU the host runs ahead, so `gpu/clock.py` takes over."""

from collections.abc import Callable
from operator import attrgetter
from time import perf_counter
from typing import Any


class Duration:
    """A sum of spans between marks, which only `Clock.read` gives whole."""

    seconds = 0.0


class Clock:
    """Marks points in a rank's work. Any of its figures may be a callable that waits for the GPU."""

    # Called with the time of each mark. It gives the phase to which the time since the last one belongs.
    on_mark: Callable[[float], str] = str

    def mark(self, since: Any = None, total: Duration | None = None) -> Any:
        """The point after all work so far. The time since an earlier mark is added to `total`."""
        self.on_mark(now := perf_counter())
        if total is not None:
            total.seconds += now - since
        return now

    def read(self, *totals: Duration) -> Any:
        return sum(map(attrgetter("seconds"), totals)) if totals else None

    def position(self, with_stack: bool) -> dict[str, Any]:
        """The fields of a heartbeat that the host cannot tell."""
        return {}
