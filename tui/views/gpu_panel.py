"""Every GPU's VRAM and utilisation in a few lines, for an overview whose table cannot list them all."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from dmon import words
from dmon.snapshot import Floats, RankView, Snapshot
from tui.draw.lines import Line, box, fit, simplify, with_bottom
from tui.draw.table import gauge, gauge_colour
from tui.text import numbers
from tui.text.styles import DIM, LEVELS
from tui.text.tables import gpu_rows, uses_gpu
from tui.text.vram import vram_columns

# The rows of the smallest panel: a border around one line for VRAM and one for utilisation.
MIN_HEIGHT = 4
MIN_BAR_WIDTH, MAX_BAR_WIDTH = 3, 20
# Hosts have 4 or 8 GPUs, so with one of these numbers of gauges in a line, hosts line up.
_GAUGES_ACROSS = (8, 4, 2, 1)
# A GPU that is less than this share as busy as the median one is highlighted.
IDLE_SHARE = 0.5
# Bars of these colours are dimmed, so that the others stand out.
_USUAL_COLOURS = ("blue", "green")


class GpuPanel:
    """A gauge for each GPU where those fit. Otherwise a bar chart, which names the fullest and least busy."""

    def __init__(self, run: Snapshot) -> None:
        self.ranks, self.others = run.ranks, run.other_gpus
        # Beside GPUs that have rows of their own, a rank without sensors would count twice.
        ranks = [rank for rank in run.ranks if rank.gpu or (uses_gpu(rank) and not run.other_gpus)]
        self.gpus = _without_repeats([*ranks, *gpu_rows(run)])
        self._vram = vram_columns(run, self.gpus)[0]
        self._used = _readings(list(map(self._vram.value, self.gpus)))
        self._total = _readings([row.vram_total_bytes or None for row in self.gpus])
        self._busy = _readings([row.gpu.util_pct if row.gpu else None for row in self.gpus]) / 100
        # A log may hold any number at all.
        with np.errstate(over="ignore"):
            self._full = self._used / self._total

    @property
    def fullest(self) -> RankView | None:
        """By its share of the GPU's size, or in bytes if no size is known."""
        return self._highest(self._full) or self._highest(self._used)

    @property
    def least_busy(self) -> RankView | None:
        return self._highest(-self._busy)

    @cached_property
    def _idle_below(self) -> float:
        known = np.sort(self._busy[~np.isnan(self._busy)])
        return IDLE_SHARE * float(known[len(known) // 2]) if len(known) else 0.0

    def _busy_colour(self, share: float) -> str:
        return "bold yellow" if share < self._idle_below else "green"

    def render(self, width: int, max_height: int) -> list[Line]:
        title: Line = [(words.counted(len(self.gpus), "GPU"), "bold"), (f"  {self._vram.title}", "blue")]
        if gauges := self._gauges(width - 2, max_height - 2):
            return box([*title, (" in GiB, and ", DIM), ("util", "green")], gauges, width, len(gauges) + 2)
        each = math.ceil(len(self.gpus) / max(width - 9, 1))
        unknown = int((np.isnan(self._full) | np.isnan(self._busy)).sum())
        title += [(" and ", DIM), ("util", "green")]
        title += [(f"  a bar is the worst of {each:,}" * (each > 1), DIM)]
        title += [(f"  {unknown:,} unknown" * bool(unknown), "yellow")]
        bars = [
            [(" VRAM ", DIM), *_bars(self._full, each, np.fmax, gauge_colour, width - 9)],
            [(" util ", DIM), *_bars(self._busy, each, np.fmin, self._busy_colour, width - 9)],
        ]
        return with_bottom(box(title, bars, width, MIN_HEIGHT), self._extremes())

    def _highest(self, values: Floats) -> RankView | None:
        return None if np.isnan(values).all() else self.gpus[int(np.nanargmax(values))]

    def _extremes(self) -> Line:
        line: Line = []
        if gpu := self.fullest:
            line += [(f" fullest: {_name(gpu, 'rank ')} ", DIM), (f"{self._vram.cell(gpu)} ", "bold")]
        if (gpu := self.least_busy) and gpu.gpu:
            line += [("─" * bool(line) + f" least busy: {_name(gpu, 'rank ')} ", DIM)]
            line += [(f"{gpu.gpu.util_pct:.0f}% ", "bold")]
        return line

    def _gauges(self, width: int, height: int) -> list[Line]:
        """Empty if they do not fit. Sizes lose their decimal only where that makes them fit."""
        if len(self.gpus) > height * _GAUGES_ACROSS[0]:
            return []
        names = _right_aligned([_name(gpu, "") for gpu in self.gpus])
        for decimals in (1, 0):
            # The widths do not depend on the readings, so the layout stays as they change.
            totals = _right_aligned([_gib(total, decimals) for total in self._total.tolist()])
            used = _right_aligned([_gib(count, decimals) for count in self._used.tolist()], len(totals[0]))
            text_width = len(f"{names[0]}  {used[0]}/{totals[0]} 100% ")
            fitting = (n for n in _GAUGES_ACROSS if n * (text_width + MIN_BAR_WIDTH + 1) - 2 <= width)
            if (across := next(fitting, 0)) * height >= len(self.gpus):
                break
        else:
            return []
        bar = min((width + 2) // across - text_width - 1, MAX_BAR_WIDTH)
        lines: list[Line] = [[] for _ in range(0, len(self.gpus), across)]
        for at, (share, busy) in enumerate(zip(self._full, self._busy, strict=True)):
            lines[at // across] += [
                (f"{' │' * bool(at % across)}{names[at]} ", DIM),
                *fit(gauge(share, bar), bar),
                (f" {used[at]}/{totals[at]} ", ""),
                (numbers.percent(busy).rjust(4), self._busy_colour(busy)),
            ]
        return lines


def _without_repeats(rows: list[RankView]) -> list[RankView]:
    """Of ranks that share a GPU, and so the driver's figure, the lowest stands for it."""
    first: dict[object, RankView] = {}
    for row in rows:
        gpu = row.gpu
        first.setdefault((row.host, gpu.index, gpu.uuid) if gpu and gpu.used_bytes else id(row), row)
    return list(first.values())


def _readings(values: list[float | None]) -> Floats:
    """NaN for those that are unknown or impossible."""
    readings = np.fromiter((math.nan if value is None else value for value in values), np.float64)
    return np.where(np.isfinite(readings) & (readings >= 0), readings, np.nan)


def _bars(shares: Floats, each: int, worst: np.ufunc, colour: Callable[[float], str], width: int) -> Line:
    """A bar for the worst of every `each` GPUs, as high as its share."""
    bars = worst.reduceat(shares, np.arange(0, len(shares), each)).tolist()
    group = _GAUGES_ACROSS[0]
    cells = max(width * group // (group + 1) // len(bars), 1)
    spaced = len(bars) * cells + (len(bars) - 1) // group <= width
    line: Line = []
    for index, share in enumerate(bars):
        line += [(" ", "")] * (spaced and index > 0 and index % group == 0)
        if math.isnan(share):
            line.append(("?" * cells, DIM))
        else:
            style = f"{DIM} {colour(share)}" if colour(share) in _USUAL_COLOURS else colour(share)
            line.append((LEVELS[round(min(share, 1) * (len(LEVELS) - 1))] * cells, style))
    return simplify(line)


def _name(row: RankView, before_rank: str) -> str:
    """Its rank, or else its host and its index there."""
    if row.rank >= 0 or not row.gpu:
        return f"{before_rank}{row.rank}"
    return f"{words.short_host(row.host)}:{row.gpu.index}" if row.host else f"GPU {row.gpu.index}"


def _gib(count: float, decimals: int) -> str:
    return "?" if math.isnan(count) else f"{count / 2**30:.{decimals}f}"


def _right_aligned(texts: list[str], least: int = 0) -> list[str]:
    width = max(least, *map(len, texts))
    return [text.rjust(width) for text in texts]
