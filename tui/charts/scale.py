"""The range of a y axis, and the ticks and labels along it."""

import math
from dataclasses import dataclass

import numpy as np

from dmon.snapshot import Floats
from tui.text import numbers

LABEL_WIDTH = 6
# Half of the largest float, so that a range can still be subtracted.
_LARGEST, _SMALLEST = 8e307, 1e-300


@dataclass(frozen=True)
class Scale:
    """A linear or logarithmic y axis."""

    low: float
    high: float
    log: bool = False

    @staticmethod
    def around(values: Floats, log: bool, from_zero: bool, ceiling: float | None) -> "Scale":
        values = np.clip(values[np.isfinite(values)], -_LARGEST, _LARGEST)
        if log and (values > _SMALLEST).any():
            low, high = float(values[values > _SMALLEST].min()), float(values.max())
            return Scale(low, high, True) if high > low * 1.000001 else Scale(low / 2, high * 2, True)
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        if from_zero and low == high == 0:
            return Scale(0.0, 1.0)
        if from_zero and low >= 0:
            return Scale(0.0, max(high, ceiling) if ceiling and ceiling < _LARGEST else high * 1.08)
        if high - low <= max(abs(high) * 1e-9, _SMALLEST):
            margin = abs(high) / 10 or 1.0
            return Scale(low - margin, high + margin)
        return Scale(low, high)

    def share(self, values: Floats) -> Floats:
        """0 at the low end and 1 at the high one. A log scale puts zero and less at its low end."""
        if not self.log:
            return (values - self.low) / (self.high - self.low)
        logs: Floats = np.log(np.where(values <= 0, self.low, values)) - math.log(self.low)
        return logs / (math.log(self.high) - math.log(self.low))

    def ticks(self, limit: int) -> list[float]:
        if self.log and self.high > 4 * self.low:
            powers = range(math.floor(math.log10(self.low)), min(math.ceil(math.log10(self.high)), 307) + 1)
            for leads in ((1, 2, 5), (1, 3), (1,)):
                candidates = (lead * 10.0**power for power in powers for lead in leads)
                ticks = [tick for tick in candidates if self.low <= tick <= self.high]
                if len(ticks) <= limit:
                    break
            ticks = ticks[:: math.ceil(len(ticks) / max(limit, 1)) or 1]
        else:
            ticks = round_numbers(self.low, self.high, limit)
        return ticks if len(ticks) > 1 else [self.low, self.high]


def round_numbers(low: float, high: float, limit: int, min_gap: float = 0.0) -> list[float]:
    # A gap a little under the even one still leaves space for the labels, and often doubles their number.
    rough = max(0.75 * (high - low) / max(limit, 1), min_gap, _SMALLEST)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(lead * power for lead in (1, 2, 5, 10) if lead * power >= rough)
    multiples = range(math.ceil(low / gap), math.floor(high / gap * (1 + 1e-12)) + 1)
    return [index * gap for index in multiples[: 2 * limit]]


def tick_labels(ticks: list[float]) -> list[str]:
    """With the fewest digits that keep them distinct and accurate."""
    gap = min(np.diff(ticks), default=0.0)
    for digits in range(3, 10):
        if all(abs(float(f"{tick:.{digits}g}") - tick) <= gap / 20 for tick in ticks):
            break
    texts = [numbers.short(tick, digits) for tick in ticks]
    return list(map(_narrow_label, ticks, texts)) if max(map(len, texts)) > LABEL_WIDTH else texts


def _narrow_label(tick: float, text: str) -> str:
    without_zero = text.replace("0.", ".", 1) if abs(tick) < 1 else text
    spellings = (text, without_zero, *(f"{tick:{form}}" for form in (".5g", ".4g", ".3g", ".1e", ".0e")))
    shortened = (each.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e") for each in spellings)
    return next((each for each in shortened if len(each) <= LABEL_WIDTH), "")
