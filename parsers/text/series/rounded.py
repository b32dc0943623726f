"""Finds the steps behind a counter that is printed rounded, such as `12K`."""

import math

from parsers.text.series.axis import StepAxis
from parsers.text.series.state import LearnedFormat, LogLine, NeedsReparse


class RoundedCounter:
    """Lines come at even intervals, so each is one stride on, as long as that rounds to what it prints."""

    def __init__(self, learned: LearnedFormat) -> None:
        self._learned = learned
        # Only for a file without an exact count: the first rank's last printed one, and its lines so far.
        self._rank: int | None = None
        self._printed, self._lines, self._changes = math.nan, 0, -1
        self._began_rounded = False

    def unround(self, line: LogLine, printed: float, axis: StepAxis | None) -> float:
        assert line.plan.count
        decimals = len(line.text[line.plan.count].partition(b".")[2])
        unit = line.plan.layout.counter_multiple / 10**decimals
        if axis is None:
            self._began_rounded, self._rank = True, line.rank
        if self._began_rounded and not self._learned.rounded_stride and line.rank == self._rank:
            self._learn_stride(printed, unit)
        stride = self._learned.rounded_stride or (axis.stride if axis else 0)
        if axis is None or not stride or stride >= unit:
            return printed
        following = axis.count + stride
        if printed - unit / 2 <= following < printed + unit:
            return following
        return math.ceil((printed - unit / 2) / stride) * stride if following < printed else printed

    def _learn_stride(self, printed: float, unit: float) -> None:
        """The lines between two changes of the printed count share its unit."""
        if printed != self._printed:
            if (
                self._changes > 0
                and printed - self._printed == unit
                and self._lines > 1
                and not unit % self._lines
            ):
                self._learned.rounded_stride = unit / self._lines
                raise NeedsReparse
            self._printed, self._lines, self._changes = printed, 0, self._changes + 1
        self._lines += 1
