"""Round numbers for an axis's ticks, and their labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tui.text import numbers

# The columns for a y axis's labels. A label takes more only if it cannot be exact in these.
LABEL_WIDTH = 6
_DAY_S = 86_400
_CLOCK_GAPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
# A tick has no more digits than these. Any after them are the error of floating point.
TICK_DIGITS = 13


@dataclass(frozen=True)
class Multiples:
    """The ticks 0, gap, 2 gap, ..., by their number."""

    gap: float

    def __getitem__(self, index: int) -> float:
        return index * self.gap

    def index_below(self, value: float) -> int:
        return math.floor(value / self.gap)

    def between(self, low: float, high: float) -> list[float]:
        slack = self.gap * 1e-6
        return [self[i] for i in range(-self.index_below(slack - low), self.index_below(high + slack) + 1)]


@dataclass(frozen=True)
class Powers:
    """The ticks of a log scale, by their number: each of `leads` times every nth power of ten."""

    leads: tuple[float, ...]
    decades: int = 1

    def __getitem__(self, index: int) -> float:
        power, lead = divmod(index, len(self.leads))
        return float(f"{self.leads[lead]}e{power * self.decades}")

    def index_below(self, value: float) -> int:
        first = math.floor(math.log10(value) / self.decades) * len(self.leads)
        return first + sum(self[first + lead] <= value for lead in range(1, len(self.leads)))


def round_gaps(least: float) -> Iterator[float]:
    """1, 2 and 5 times the powers of ten, from `least` upwards."""
    for power in range(math.floor(math.log10(least)), 308):
        yield from (gap for lead in (1, 2, 5) if (gap := float(f"{lead}e{power}")) >= least)


def count_ticks(low: float, high: float, least_gap: float) -> list[float]:
    """For steps or tokens, which are whole numbers."""
    return Multiples(next(round_gaps(max(least_gap, 1)), high - low)).between(low, high)


def clock_ticks(low: float, high: float, least_gap: float) -> list[float]:
    """For seconds: parts of a minute, an hour or a day, and then round numbers of days."""
    if least_gap > _CLOCK_GAPS_S[-1]:
        return [days * _DAY_S for days in count_ticks(low / _DAY_S, high / _DAY_S, least_gap / _DAY_S)]
    return Multiples(next(gap for gap in _CLOCK_GAPS_S if gap >= least_gap)).between(low, high)


def tick_label(tick: float) -> str:
    """Exact, and within `LABEL_WIDTH` if any spelling is."""
    mantissa, exponent = f"{tick:.{TICK_DIGITS - 1}e}".split("e")
    scientific = f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    if tick and not 1e-4 <= abs(tick) < 1e15:
        return scientific
    text = numbers.short(tick, TICK_DIGITS)
    spellings = (text, text.replace("0.", ".", 1) if abs(tick) < 1 else f"{tick:.{TICK_DIGITS}g}", scientific)
    return next((each for each in spellings if len(each) <= LABEL_WIDTH), text)
