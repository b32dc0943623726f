"""The ranks' curves side by side, in the space below a short table of ranks."""

from collections.abc import Sequence

from dmon.snapshot import CurveKey, RankView, Snapshot, names
from tui.charts.chart_view import ChartView
from tui.charts.panels import RUN_COLOURS, Panel, PanelGroup, Trace, is_flat, memory_panel, seconds_panel
from tui.draw.lines import Line
from tui.text.styles import DIM

# The least size of a chart, and the size that it keeps while there is room for all of them.
MIN_COLUMNS, MIN_ROWS = 36, 6
GOOD_COLUMNS, GOOD_ROWS = 50, 10
# Each reading's title. Where there is no room for all, the last are left out.
_READINGS = {
    names.LOSS: "loss",
    names.VRAM_BYTES: "VRAM",
    names.STEP_S: "step",
    names.WAIT_S: "wait",
    names.DATA_S: "data",
    names.RAM_BYTES: "RAM",
}


class RankCurves:
    """A colour for each rank, or with more ranks than colours, the chosen rank within the band of all."""

    def __init__(self, ranks: Sequence[RankView], chosen: int) -> None:
        numbers = sorted(rank.rank for rank in ranks)
        self._chosen = chosen if chosen in numbers else numbers[0]
        self._colours: dict[int | None, str] = dict(zip(numbers, RUN_COLOURS, strict=False))
        if len(numbers) > len(RUN_COLOURS):
            self._colours = {self._chosen: RUN_COLOURS[0], None: DIM}

    @property
    def keys(self) -> tuple[CurveKey, ...]:
        """The curves to ask the monitor for."""
        return tuple((name, rank) for name in _READINGS for rank in self._colours)

    def render(self, view: ChartView, run: Snapshot, width: int, height: int) -> list[Line]:
        """A legend and the charts, or nothing if there is no room or no reading."""
        panels = [panel for name in _READINGS if (panel := self._panel(run, name))]
        legend = [self._legend()] if len(self._colours) > 1 else []
        height -= len(legend)
        if not panels or (most_rows := height // MIN_ROWS) < 1:
            return []
        across = max(width // GOOD_COLUMNS, 1)
        if across * (height // GOOD_ROWS) < len(panels):
            across = max(width // MIN_COLUMNS, 1)
        panels = panels[: across * most_rows]
        down = -(-len(panels) // across)
        # Rows of nearly equal length, the shorter first, which gives the loss the widest chart.
        ends = [len(panels) * row // down for row in range(down + 1)]
        rows = [panels[ends[row] : ends[row + 1]] for row in range(down)]
        return [*legend, *PanelGroup(view, run, panels).render_grid(rows, width, height)]

    def _legend(self) -> Line:
        line: Line = []
        for rank, colour in self._colours.items():
            name = "all ranks, from lowest to highest" if rank is None else f"rank {rank}"
            line += [("  ━ ", colour), (name, "bold" if rank == self._chosen else DIM)]
        return line

    def _panel(self, run: Snapshot, name: str) -> Panel | None:
        traces: list[Trace] = []
        # The chosen rank comes first, so it is drawn on top. The title gives its value alone.
        for rank, colour in sorted(self._colours.items(), key=lambda each: each[0] != self._chosen):
            if curve := run.curves.get((name, rank)):
                whose = "all ranks" if rank is None else f"rank {rank}"
                label = "" if traces else f"{whose} {_READINGS[name]}"
                traces.append(Trace(label, run, curve, colour, band=rank is None))
        if not traces or (name == names.RAM_BYTES and all(is_flat(trace.curve) for trace in traces)):
            return None
        if name.endswith("_bytes"):
            return memory_panel(run, traces, name == names.VRAM_BYTES)
        return Panel(traces) if name == names.LOSS else seconds_panel(traces)
