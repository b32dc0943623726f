"""Notices a launcher that has gone silent, and a job in which no rank makes progress."""

from typing import Any

from harness.launch.clock import Clock

# Another launcher that shows no life for this long has lost its node.
SILENT_S = 120.0


class Liveness:
    """Counters in the store. Each launcher watches the next one's, and all watch the job's progress."""

    def __init__(self, store: Any, index: int, size: int, clock: Clock) -> None:
        self._store, self._index, self._clock = store, index, clock
        self.neighbour = (index + 1) % size
        self._changed: dict[str, tuple[int, float]] = {}

    def is_neighbour_silent(self) -> bool:
        self._store.add(f"alive/{self._index}", 1)
        return self._unchanged_for(f"alive/{self.neighbour}") > SILENT_S

    def idle_s(self, made_progress: bool) -> float:
        """Since any rank of the job last made progress. 0 before the first, which leaves out start-up."""
        has_begun = self._store.add("progress", made_progress) > 0
        return self._unchanged_for("progress") if has_begun else 0.0

    def _unchanged_for(self, counter: str) -> float:
        value = self._store.add(counter, 0)
        if counter not in self._changed or self._changed[counter][0] != value:
            self._changed[counter] = (value, self._clock.now)
        return self._clock.now - self._changed[counter][1]
