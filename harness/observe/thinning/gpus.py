"""Thins the readings of a rank's GPU, and keeps those with a peak of memory or a change in its health."""

import math
from collections import deque

from dmon.probes.reading import HIGH_SHARE, READINGS_TO_CLEAR, throttle_faults
from harness.jsonl.writer import Record

# The sensors' own interval, and the longest between two written readings.
READING_S, MAX_EVERY_S = 5, 240
# More memory than this share of the GPU's makes a peak.
PEAK_SHARE = 0.01


class GpuThinner:
    """Gives out one reading in `every`, and enough around each change for an alert to begin and to end."""

    def __init__(self, every: int) -> None:
        self.every_s = min(every * READING_S, MAX_EVERY_S)
        self._written_at = self._highest = -math.inf
        self._states: deque[object] = deque([None], maxlen=READINGS_TO_CLEAR)
        # The fullest of the readings since the one that was last written.
        self._fullest: Record | None = None

    def feed(self, reading: Record, is_stuck: bool) -> list[Record]:
        """The records to write. Once a rank is stuck, its GPU's last reading must not be of its work."""
        now, share, is_first = reading["time"], _share(reading), self._written_at == -math.inf
        state = throttle_faults(reading["throttle"]), reading["ecc_errors"], share >= HIGH_SHARE, is_stuck
        has_changed = any(state != earlier for earlier in self._states)
        self._states.append(state)
        is_due = not 0 <= now - self._written_at < self.every_s
        if not (has_changed or is_due or share >= self._highest + PEAK_SHARE):
            self._fullest = max(self._fullest or reading, reading, key=_share)
            return []
        records = [peak for peak in self.finish() if _share(peak) >= share + PEAK_SHARE]
        self._written_at, self._highest = now, max(self._highest, share)
        return [*records, reading if is_first else _brief(reading)]

    def finish(self) -> list[Record]:
        fullest, self._fullest = self._fullest, None
        return [_brief(fullest)] if fullest else []


def _share(reading: Record) -> float:
    return float((reading["used_bytes"] or 0) / (reading["total_bytes"] or math.inf))


def _brief(reading: Record) -> Record:
    """The `start` record has the host, and the first reading the GPU's name."""
    return reading | {"host": None, "name": None}
