"""Curves as braille dots. A column of dots spans all the values that fall in it, so no spike is lost."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from dmon.snapshot import Floats
from tui.draw.lines import Line

DOTS_ACROSS, DOTS_DOWN = 2, 4
_BRAILLE = 0x2800
_DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


@dataclass(frozen=True)
class Reduced:
    """A series with one entry for each column of dots. NaN stands where it has no finite reading."""

    low: Floats
    high: Floats
    # The line's height at each column's left and right edge, which joins it to its neighbours.
    entering: Floats
    leaving: Floats
    # The columns that hold a reading, and those in which one is not finite.
    filled: NDArray[np.bool_]
    broken: NDArray[np.bool_]


def reduce(x: Floats, low: Floats, high: Floats, left: float, right: float, columns: int) -> Reduced:
    """`x` rises. The first column is centred on `left` and the last on `right`."""
    half = (right - left) / max(columns - 1, 1) / 2
    edges = np.linspace(left - half, right + half, columns + 1)
    bounds = x.searchsorted(edges)
    filled = bounds[1:] > bounds[:-1]
    lows, highs, broken = np.full(columns, np.nan), np.full(columns, np.nan), np.zeros(columns, dtype=bool)
    if filled.any():
        starts, seen = bounds[:-1][filled] - bounds[0], slice(bounds[0], bounds[-1])
        lows[filled], highs[filled] = (
            np.minimum.reduceat(low[seen], starts),
            np.maximum.reduceat(high[seen], starts),
        )
        broken = filled & ~(np.isfinite(lows) & np.isfinite(highs))
        if broken.any():
            lows[filled] = np.fmin.reduceat(np.where(np.isfinite(low[seen]), low[seen], np.nan), starts)
            highs[filled] = np.fmax.reduceat(np.where(np.isfinite(high[seen]), high[seen], np.nan), starts)
    inside = (bounds > 0) & (bounds < len(x))
    after = np.clip(bounds, 0, len(x) - 1)
    before = np.maximum(after - 1, 0)
    from_y, to_y = (low[before] + high[before]) / 2, (low[after] + high[after]) / 2
    crossing = from_y + (to_y - from_y) * (edges - x[before]) / (x[after] - x[before])
    crossing = np.where(inside & np.isfinite(crossing), crossing, np.nan)
    return Reduced(lows, highs, crossing[:-1], crossing[1:], filled, broken)


class Raster:
    """Later layers cover earlier ones, a cell at a time."""

    def __init__(self, width: int, height: int) -> None:
        self._codes = np.zeros((height, width), dtype=np.int64)
        self._layers = np.zeros((height, width), dtype=np.int64)
        self._styles = [""]

    def span(self, low: Floats, high: Floats, style: str) -> None:
        """Fill each column of dots between two heights, where 0 is the bottom and 1 the top."""
        height, width = self._codes.shape
        levels = height * DOTS_DOWN - 1
        rows = np.arange(levels, -1, -1)[:, np.newaxis]
        dots = (rows >= np.rint(np.clip(low, 0, 1) * levels)) & (
            rows <= np.rint(np.clip(high, 0, 1) * levels)
        )
        cells = dots.reshape(height, DOTS_DOWN, width, DOTS_ACROSS).transpose(0, 2, 1, 3)
        codes = (cells * _DOT_BITS).sum(axis=(2, 3))
        drawn = codes > 0
        # Dots of the layers below stay, or a curve drawn over a spike would hide its tip.
        below = np.where(self._codes >= _BRAILLE, self._codes, 0) & 0xFF
        self._codes[drawn] = (_BRAILLE + (codes | below))[drawn]
        self._layers[drawn] = self._layer(style)

    def put(self, column: int, row: int, char: str, style: str, over: bool = True) -> None:
        if over or not self._codes[row, column]:
            self._codes[row, column], self._layers[row, column] = ord(char), self._layer(style)

    def lines(self) -> list[Line]:
        lines = []
        for codes, layers in zip(
            np.where(self._codes, self._codes, 32).tolist(), self._layers.tolist(), strict=True
        ):
            text, line, at = "".join(map(chr, codes)), [], 0
            for layer, cells in groupby(layers):
                count = len(list(cells))
                line.append((text[at : at + count], self._styles[layer]))
                at += count
            lines.append(line)
        return lines

    def _layer(self, style: str) -> int:
        if style not in self._styles:
            self._styles.append(style)
        return self._styles.index(style)
