"""The range of an axis, and the round numbers along it."""

import math
from dataclasses import dataclass

import numpy as np

from dmon.snapshot import Floats
from tui import figures

# The first readings are left off the scale when they would squeeze all the others into this share of it.
EARLY_READINGS, SQUEEZED_SHARE = 3, 0.1
# Half of the largest float, so that a range can still be subtracted.
_LARGEST, _SMALLEST = 8e307, 1e-300


@dataclass(frozen=True)
class Reach:
    """What a linear axis takes in beyond its readings."""

    zero: bool = False
    ceiling: float | None = None


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool = False

    @staticmethod
    def around(values: Floats, log: bool, reach: Reach) -> "Scale":
        values = np.clip(values[np.isfinite(values)], -_LARGEST, _LARGEST)
        if log and (values > _SMALLEST).any():
            low, high = float(values[values > _SMALLEST].min()), float(values.max())
            return Scale(low, high, True) if high > low * 1.000001 else Scale(low / 2, high * 2, True)
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        if reach.zero and low == high == 0:
            return Scale(0.0, 1.0)
        if reach.zero and low >= 0:
            return Scale(
                0.0, max(high, reach.ceiling) if reach.ceiling and reach.ceiling < _LARGEST else high * 1.08
            )
        if high - low <= max(abs(high) * 1e-9, _SMALLEST):
            room = abs(high) / 10 or 1.0
            return Scale(low - room, high + room)
        return Scale(low, high)

    def share(self, values: Floats) -> Floats:
        """0 at the low end and 1 at the high one. On a log scale, zero and less lie below it."""
        if not self.log:
            return (values - self.low) / (self.high - self.low)
        logs: Floats = np.log(np.where(values <= 0, self.low, values)) - math.log(self.low)
        return logs / (math.log(self.high) - math.log(self.low))

    def ticks(self, most: int) -> list[float]:
        if self.log and self.high > 4 * self.low:
            powers = range(math.floor(math.log10(self.low)), min(math.ceil(math.log10(self.high)), 307) + 1)
            for leads in ((1, 2, 5), (1, 3), (1,)):
                ticks = [
                    t for p in powers for lead in leads if self.low <= (t := lead * 10.0**p) <= self.high
                ]
                if len(ticks) <= most:
                    break
            ticks = ticks[:: math.ceil(len(ticks) / max(most, 1)) or 1]
        else:
            ticks = round_numbers(self.low, self.high, most)
        return ticks if len(ticks) > 1 else [self.low, self.high]


def round_numbers(low: float, high: float, most: int, least_gap: float = 0.0) -> list[float]:
    # A gap a little under the even one still leaves the labels their room, and often doubles their number.
    rough = max(0.75 * (high - low) / max(most, 1), least_gap, _SMALLEST)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(lead * power for lead in (1, 2, 5, 10) if lead * power >= rough)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap * (1 + 1e-12)) + 1)][
        : 2 * most
    ]


def labels(ticks: list[float]) -> list[str]:
    """With as few digits as keep them apart and true."""
    gap = min(np.diff(ticks), default=0.0)
    for digits in range(3, 10):
        if all(abs(float(f"{tick:.{digits}g}") - tick) <= gap / 20 for tick in ticks):
            break
    return [figures.short(tick, digits) for tick in ticks]


def early_outliers(values: Floats, rest_low: float, rest_high: float) -> bool:
    """Whether the first readings lie so far from the others' range that they should be left off the scale."""
    first = values[:EARLY_READINGS]
    whole = max(np.fmax.reduce(first), rest_high) - min(np.fmin.reduce(first), rest_low)
    return bool(len(values) > 3 * EARLY_READINGS and 0 < rest_high - rest_low < SQUEEZED_SHARE * whole)
