"""Curves as braille dots. A column of dots spans all the values that fall in it, so no spike is lost."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dmon.snapshot import Floats
from tui.draw.lines import Line, simplify

DOTS_ACROSS, DOTS_DOWN = 2, 4
_BRAILLE = 0x2800
_DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


@dataclass(frozen=True)
class Bins:
    """A series with one entry for each column of dots. A column without a finite reading holds NaN."""

    low: Floats
    high: Floats
    # The same, extended to where the line crosses into the neighbouring columns, so that it has no gaps.
    bottom: Floats
    top: Floats
    # The columns that hold a reading, and those that hold one that is not finite.
    filled: NDArray[np.bool_]
    non_finite: NDArray[np.bool_]


def bin_series(x: Floats, low: Floats, high: Floats, left: float, right: float, columns: int) -> Bins:
    """`x` is ascending. The first column is centred on `left` and the last on `right`."""
    half = (right - left) / max(columns - 1, 1) / 2
    edges = np.linspace(left - half, right + half, columns + 1)
    bounds = x.searchsorted(edges)
    filled = bounds[1:] > bounds[:-1]
    starts, seen = bounds[:-1][filled] - bounds[0], slice(bounds[0], bounds[-1])
    lows, highs = np.full((2, columns), np.nan)
    lows[filled] = np.minimum.reduceat(low[seen], starts)
    highs[filled] = np.maximum.reduceat(high[seen], starts)
    non_finite = filled & ~(np.isfinite(lows) & np.isfinite(highs))
    if non_finite.any():
        lows[filled] = np.fmin.reduceat(np.where(np.isfinite(low[seen]), low[seen], np.nan), starts)
        highs[filled] = np.fmax.reduceat(np.where(np.isfinite(high[seen]), high[seen], np.nan), starts)
    inside = (bounds > 0) & (bounds < len(x))
    after = np.clip(bounds, 0, len(x) - 1)
    before = np.maximum(after - 1, 0)
    from_y, to_y = (low[before] + high[before]) / 2, (low[after] + high[after]) / 2
    crossing = from_y + (to_y - from_y) * (edges - x[before]) / (x[after] - x[before])
    crossing = np.where(inside & np.isfinite(crossing), crossing, np.nan)
    bottom = np.fmin(lows, np.fmin(crossing[:-1], crossing[1:]))
    top = np.fmax(highs, np.fmax(crossing[:-1], crossing[1:]))
    return Bins(lows, highs, bottom, top, filled, non_finite)


class Raster:
    """A grid of character cells. Each has the style that was drawn in it last."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self._top_dot = height * DOTS_DOWN - 1
        self._codes = np.full((height, width), ord(" "))
        self._styles = np.full((height, width), "", dtype=object)

    def row_of(self, share: float) -> int:
        """The row at a height, where 0 is the bottom and 1 the top."""
        dot = round(min(max(float(np.nan_to_num(share)), 0.0), 1.0) * self._top_dot)
        return (self._top_dot - dot) // DOTS_DOWN

    def rows_of(self, shares: Floats) -> list[int]:
        """The same for many heights, all within the grid."""
        return [int(row) for row in (self._top_dot - np.rint(shares * self._top_dot)) // DOTS_DOWN]

    def fill(self, low: Floats, high: Floats, style: str, hides: bool = False) -> None:
        """Fill each column of dots between two heights. `hides` clears other dots from the cells used."""
        levels = np.arange(self._top_dot, -1, -1)[:, np.newaxis]
        lowest, highest = np.rint(np.clip([low, high], 0, 1) * self._top_dot)
        dots = (levels >= lowest) & (levels <= highest)
        cells = dots.reshape(self.height, DOTS_DOWN, self.width, DOTS_ACROSS).transpose(0, 2, 1, 3)
        codes = (cells * _DOT_BITS).sum(axis=(2, 3))
        drawn = codes > 0
        # Earlier dots stay, or a curve drawn over a spike would hide its tip.
        earlier = np.where(self._codes >= _BRAILLE, self._codes, 0) & (0 if hides else 0xFF)
        self._codes[drawn] = (_BRAILLE + (codes | earlier))[drawn]
        self._styles[drawn] = style

    def put(self, column: int, row: int, char: str, style: str, overwrite: bool = True) -> None:
        if overwrite or self._codes[row, column] == ord(" "):
            self._codes[row, column], self._styles[row, column] = ord(char), style

    def lines(self) -> list[Line]:
        rows = zip(self._codes.tolist(), self._styles.tolist(), strict=True)
        return [simplify(zip(map(chr, codes), styles, strict=True)) for codes, styles in rows]
