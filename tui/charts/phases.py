"""Draws the phases of a step as stacked bars, over the steps of a run."""

from collections.abc import Sequence
from itertools import accumulate

from dmon import words
from dmon.snapshot import PHASES, Period
from tui.draw.lines import Line, justify, simplify, width_of
from tui.text import numbers
from tui.text.profile import joined
from tui.text.styles import DIM

# Each phase has a fill of its own, so that none is told by colour alone.
FILLS = {
    "data": ("░", "yellow"),
    "forward": ("█", "blue"),
    "backward": ("▓", "cyan"),
    "sync": ("╱", "magenta"),
    "optimizer": ("▒", "green"),
    "other": ("▚", "red"),
}
AXIS_WIDTH = 9
# A bar that is more than this many times as high as the median one is cut off, or it would flatten the rest.
MAX_HEIGHT = 4


def legend(shares: dict[str, float], width: int) -> list[Line]:
    entries: list[Line] = [
        [(" ", ""), FILLS[phase], (f" {phase} ", ""), (numbers.percent(shares[phase]), "bold")]
        for phase in PHASES
    ]
    gap = (" " * min(max(width - sum(map(width_of, entries)), 0) // len(entries), 2), "")
    lines: list[Line] = [[]]
    for entry in entries:
        if lines[-1] and width_of(lines[-1] + entry) > width:
            lines.append([])
        lines[-1] += [*entry, gap]
    return lines


def stacked_bars(periods: Sequence[Period], width: int, height: int) -> list[Line]:
    """A bar's height is the length of a step. The last row names the first and the last step."""
    columns, rows = max(width - AXIS_WIDTH, 1), height - 1
    periods = joined(periods, columns)
    lengths = sorted(period.step_s for period in periods)
    top = min(lengths[-1], MAX_HEIGHT * lengths[len(lengths) // 2]) or 1.0
    bars = [_bar(period, top, rows) for period in periods]
    labels = {rows - 1: words.seconds(top)}
    lines = [
        [
            (f"{labels[row]:>7} ┤" if row in labels else f"{'│':>{AXIS_WIDTH}}", DIM),
            *simplify(bars[column * len(bars) // columns][row] for column in range(columns)),
        ]
        for row in reversed(range(rows))
    ]
    first, last = f"{'0 └':>{AXIS_WIDTH}} step {periods[0].first_step:,}", f"{periods[-1].last_step:,} "
    return [*lines, justify([(first, DIM)], [(last, DIM)], width)]


def _bar(period: Period, top: float, rows: int) -> Line:
    """From the bottom up. A cell has the phase that is at its middle."""
    ends = list(zip(PHASES, accumulate(period.phases[name] * period.step_s for name in PHASES), strict=True))
    middles = ((row + 0.5) / rows * top for row in range(rows))
    cells = [next((FILLS[phase] for phase, end in ends if middle < end), (" ", "")) for middle in middles]
    return [*cells[:-1], ("↑", "bold")] if period.step_s > top * (1 + 0.5 / rows) else cells
