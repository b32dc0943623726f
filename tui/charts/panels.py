"""Puts a run's curves into charts in boxes, with their latest values in the title."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dmon import words
from dmon.snapshot import Curve, Snapshot
from tui.charts.chart import Marks, Series, chart, no_chart
from tui.charts.chart_view import ChartView
from tui.draw.lines import Line, box, horizontal, split_evenly, width_of, with_bottom
from tui.text import numbers
from tui.text.styles import DIM
from tui.text.vram import log_source

MIB, GIB = 2**20, 2**30
RUN_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
# Memory is flat if it varies by less than this share, which is about one row of a chart that starts at zero.
FLAT_SHARE = 0.1
# Every process grows at first, as it makes its buffers and the optimizer's state.
WARM_UP_READINGS, WARM_UP_SHARE = 10, 0.05


@dataclass(frozen=True)
class Trace:
    """One curve of a run, and how to draw it."""

    # Empty leaves the trace out of the title.
    label: str
    run: Snapshot
    curve: Curve
    style: str
    band: bool = False
    points: bool = False
    # The title gives the highest rank's value, and not the mean.
    highest: bool = False
    # The value for the title, where that is not simply the last one.
    latest: float | None = None
    # What is compared, where runs are overlaid.
    metric: str = ""
    marks: Marks | None = None


@dataclass(frozen=True)
class Panel:
    """The traces of one chart, and its y axis."""

    traces: Sequence[Trace]
    format: Callable[[float], str] = numbers.number
    # The y axis is labelled in multiples of this.
    unit: float = 1.0
    from_zero: bool = False
    suffix: str = ""
    # A value that the y axis always includes, such as the GPU's total memory.
    ceiling: float | None = None
    # A current figure for the top right corner, if it fits.
    note: str = ""


class PanelGroup:
    """Draws panels over a shared x axis. The first is the main one, and its border describes the axis."""

    def __init__(self, view: ChartView, run: Snapshot, panels: Sequence[Panel]) -> None:
        self._view, self._run, self._main = view, run, panels[0]
        traces = [trace for panel in panels for trace in panel.traces if len(trace.curve)]
        self._x = {trace.curve: view.x_of(trace.run, trace.curve.step) for trace in traces}
        self._axes = view.axes(run, [x for x in self._x.values() if x is not None])

    def render_grid(self, rows: Sequence[Sequence[Panel]], width: int, height: int) -> list[Line]:
        lines = []
        for row, row_height in zip(rows, split_evenly(height, len(rows)), strict=True):
            widths = zip(row, split_evenly(width, len(row)), strict=True)
            lines += horizontal(*(self.render(panel, each, row_height) for panel, each in widths))
        return lines

    def render(self, panel: Panel, width: int, height: int) -> list[Line]:
        series = []
        for trace in panel.traces:
            if (x := self._x.get(curve := trace.curve)) is not None:
                # Dividing copies a curve, which may hold millions of readings.
                values = (curve.low, curve.mean, curve.high)
                low, mean, high = values if panel.unit == 1 else (each / panel.unit for each in values)
                band = (low, high) if trace.band and curve.low is not curve.mean else None
                series.append(Series(x, mean, trace.style, band, trace.points, trace.marks))
        axes = replace(self._axes, from_zero=panel.from_zero, ceiling=(panel.ceiling or 0) / panel.unit)
        *content, rule = chart(series, axes, width - 2, height - 1)
        if not series and any(len(trace.curve) for trace in panel.traces):
            reason = f"This log does not record {self._view.axis}. Press x for the next axis."
            *content, rule = no_chart(reason, width - 2, height - 1)
        note = panel.note if self._view.cursor is None else ""
        note = self._view.describe(self._run) if panel is self._main else note
        title = [*self._title(panel, width), (panel.suffix, DIM)]
        return with_bottom(box(title, content, width, height, note), rule)

    def _title(self, panel: Panel, width: int) -> Line:
        title: Line = []
        values: Line = []
        for trace in (each for each in panel.traces if each.label):
            value, curve = trace.latest, trace.curve
            if value is None or self._view.cursor is not None:
                value = self._view.value(self._x.get(curve), curve.high if trace.highest else curve.mean)
            text = numbers.UNKNOWN if value is None else panel.format(value)
            label = "  " * bool(title) + "● " * trace.points + trace.label
            title += [(f"{label} ", trace.style), (text, "bold")]
            values += (
                [(" " * 2 * bool(values), ""), trace.marks.symbol, (f" {text}", "bold")]
                if trace.marks
                else []
            )
        if not values:
            return title
        metric = (f"{panel.traces[0].metric}: ", "")
        # The legend says which run has which letter.
        return [metric, *(title if width_of([metric, *title]) <= width - 4 else values)]


def bytes_panel(traces: Sequence[Trace], suffix: str = "", ceiling: float | None = None) -> Panel:
    """Its y axis is in the unit that its title uses."""
    large = ceiling or any(trace.curve.high[-1] >= GIB for trace in traces if len(trace.curve))
    return Panel(traces, numbers.size, GIB if large else MIB, True, suffix, ceiling)


def memory_panel(run: Snapshot, traces: Sequence[Trace], is_vram: bool) -> Panel:
    """RAM, or the log's figure for VRAM against the GPUs' size."""
    if not is_vram:
        return bytes_panel(traces)
    totals = {rank.vram_total_bytes for rank in run.ranks if rank.vram_total_bytes}
    panel = bytes_panel(traces, f" ({log_source(run)})", max(totals, default=None))
    return replace(panel, format=partial(numbers.size_of, total=min(totals))) if len(totals) == 1 else panel


def seconds_panel(traces: Sequence[Trace]) -> Panel:
    """Its y axis is in the unit that its title uses."""
    is_short = all(trace.curve.mean[-1] < 1 for trace in traces if len(trace.curve))
    return Panel(traces, words.seconds, 0.001 if is_short else 1, from_zero=True)


def is_flat(memory: Curve) -> bool:
    """Whether memory has stayed the same since its first steps, so that a chart says nothing."""
    later = memory.high[max(int(len(memory) * WARM_UP_SHARE), WARM_UP_READINGS) :]
    return not (len(later) and np.fmin.reduce(later) < (1 - FLAT_SHARE) * np.fmax.reduce(later))
