"""The range of a y axis, widened so that round ticks fall a whole number of rows apart."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from dmon.snapshot import Floats
from tui.charts.raster import DOTS_DOWN
from tui.charts.ticks import Multiples, Powers, round_gaps

# Far enough inside the floats that a range can still be widened and subtracted.
_LARGEST, _SMALLEST = 1e300, 1e-300
# A tick stands at the second dot from the bottom of its row. These are the rest of the row, in rows.
_BELOW_TICK, _ABOVE_TICK = 1 / DOTS_DOWN, (DOTS_DOWN - 2) / DOTS_DOWN
# Each of these divides a decade into nearly equal parts.
_LOG_LEADS = ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2.5, 4, 6), (1, 1.5, 2, 3, 5, 7))
# Ticks are never further apart than this, since values between them would be hard to read off.
MAX_ROWS_APART = 8
# The scale on which the curves are tallest is chosen. A label in every row, or only two labels, counts as
# this share of that height.
CROWDED, SPARSE = 0.72, 0.7


@dataclass(frozen=True)
class Scale:
    """A linear or logarithmic y axis."""

    low: float
    high: float
    log: bool = False
    # The value of each row that has a tick, counted from the bottom.
    ticks: dict[int, float] = field(default_factory=dict)

    @staticmethod
    def around(values: Floats, log: bool, from_zero: bool, ceiling: float | None) -> "Scale":
        """The least range for these values, as yet without ticks."""
        values = np.clip(values[np.isfinite(values)], -_LARGEST, _LARGEST)
        if log and (values > _SMALLEST).any():
            low, high = float(values[values > _SMALLEST].min()), float(values.max())
            return Scale(low, high, True) if high > low * 1.000001 else Scale(low / 2, high * 2, True)
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        if from_zero and low >= 0:
            top = max(high, ceiling) if ceiling and ceiling < _LARGEST else high
            return Scale(0.0, top if top > _SMALLEST else 1.0)
        if high - low <= max(abs(high) * 1e-9, _SMALLEST):
            margin = abs(high) / 10 if abs(high) > _SMALLEST else 1.0
            return Scale(low - margin, high + margin)
        return Scale(low, high)

    def share(self, values: Floats) -> Floats:
        """0 at the low end and 1 at the high one. A log scale puts zero and less at its low end."""
        if not self.log:
            return (values - self.low) / (self.high - self.low)
        logs: Floats = np.log(np.where(values <= 0, self.low, values)) - math.log(self.low)
        return logs / self._length

    def with_ticks(self, rows: int) -> "Scale":
        """A range that holds this one, and has evenly spaced ticks in a chart of this many rows."""

        def merit(scale: Scale) -> tuple[float, int]:
            count = len(scale.ticks)
            weight = CROWDED if count == rows else SPARSE if count == 2 else 1.0
            return round(weight * self._length / scale._length, 2), count

        fits = (fit for series in self._tick_series(rows) for fit in self._fits(series, rows))
        return max(fits, key=merit, default=self)

    @property
    def _length(self) -> float:
        return self._place(self.high) - self._place(self.low)

    def _place(self, value: float) -> float:
        """Where a value lies along the axis, in any unit."""
        if not self.log:
            return value
        return math.log(value) if value > 0 else -math.inf

    def _tick_series(self, rows: int) -> Iterator[Multiples | Powers]:
        """Within a decade, a log scale too may have ticks at equal differences."""
        if self.log:
            yield from map(Powers, _LOG_LEADS)
            decades = round_gaps(max(self._length / math.log(10) / rows, 2))
            yield from (Powers((1,), int(each)) for each in islice(decades, 4))
        if not self.log or self.high < 10 * self.low:
            yield from map(Multiples, islice(round_gaps((self.high - self.low) / rows), 5))

    def _fits(self, series: Multiples | Powers, rows: int) -> Iterator["Scale"]:
        """A scale for each number of rows between these ticks at which the range fits."""
        first, last = series.index_below(self.low), series.index_below(self.high) + 1
        origin = self._place(series[first])
        if not math.isfinite(gap := (self._place(series[last]) - origin) / (last - first)):
            return
        for apart in range(1, min(MAX_ROWS_APART, max(rows - 1, 1)) + 1):
            # Rows are counted from the first tick's, which may be below the chart.
            per_row = gap / apart
            lowest = math.floor((self._place(self.low) - origin) / per_row + _BELOW_TICK)
            highest = math.ceil((self._place(self.high) - origin) / per_row - _ABOVE_TICK)
            if (spare := rows - (highest - lowest + 1)) < 0:
                return
            # Rows to spare go below the curves as far as the next tick, and otherwise above them.
            bottom = lowest - (lowest % apart if lowest % apart <= spare else 0)
            ticks = {
                row: series[first + (bottom + row) // apart] for row in range(-bottom % apart, rows, apart)
            }
            start = origin + bottom * per_row
            # On a log scale, ticks are only nearly even. Each must still lie in the row that it labels.
            errors = ((self._place(tick) - start) / per_row - row for row, tick in ticks.items())
            if len(ticks) >= min(rows, 2) and all(-_BELOW_TICK <= each <= _ABOVE_TICK for each in errors):
                ends = np.array([-_BELOW_TICK, rows - 1 + _ABOVE_TICK]) * per_row + start
                low, high = (np.exp(ends) if self.log else ends).tolist()
                if math.isfinite(self._place(high) - self._place(low)):
                    yield Scale(low, high, self.log, ticks)
