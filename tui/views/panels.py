"""Charts in boxes, with their latest values in the title, for every view that draws curves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dmon.snapshot import TOKENS_SEEN, Curve, CurveKey, Snapshot
from tui import figures
from tui.draw.chart import LABEL_WIDTH, Frame, Series, chart
from tui.draw.lines import FAINT, SERIES, Line, box, centred, width_of
from tui.draw.scale import Reach
from tui.lens import Lens

MIB, GIB = 2**20, 2**30


@dataclass(frozen=True)
class Trace:
    label: str
    run: Snapshot
    curve: Curve
    style: str
    band: bool = False
    points: bool = False
    # The title gives the highest rank's value, and not the mean.
    highest: bool = False
    # The figure for the title, where that is not simply the last value.
    latest: float | None = None


@dataclass(frozen=True)
class Panel:
    traces: Sequence[Trace]
    show: Callable[[float | None], str] = figures.number
    # The axis is drawn in these units, from zero if that is where the reading starts to mean something.
    unit: float = 1.0
    from_zero: bool = False
    suffix: str = ""
    # A size that the axis always reaches, such as the GPU's.
    ceiling: float | None = None


class Charts:
    """Draws panels over one axis, and remembers where, for the mouse."""

    def __init__(self, lens: Lens, run: Snapshot, panels: Sequence[Panel]) -> None:
        self._lens, self._run = lens, run
        self._x = {
            trace.curve: lens.x_of(trace.run, trace.curve.step) for panel in panels for trace in panel.traces
        }
        self._frame: Frame = lens.frame(run, [x for x in self._x.values() if x is not None])

    def draw(self, panel: Panel, width: int, height: int, noted: bool = False) -> list[Line]:
        title: Line = []
        series = []
        for trace in panel.traces:
            curve, x = trace.curve, self._x[trace.curve]
            at_end = self._lens.cursor is None and trace.latest is not None
            value = panel.show(
                trace.latest if at_end else self._lens.value(x, curve.high if trace.highest else curve.mean)
            )
            sign = "● " if trace.points else ""
            title += [("  " * bool(title) + sign + trace.label + " ", trace.style), (value, "bold")]
            if x is not None and len(x):
                low, mean, high = (
                    each / panel.unit if panel.unit != 1 else each
                    for each in (curve.low, curve.mean, curve.high)
                )
                band = (low, high) if trace.band and curve.low is not curve.mean else None
                series.append(Series(x, mean, trace.style, band, trace.points))
        if width_of(title) > width - 4 and not noted and len({id(each.run) for each in panel.traces}) > 1:
            # The main chart names the runs, in the same order and colours.
            values = zip(title[1::2], panel.traces, strict=True)
            title = [(panel.traces[0].label.partition(": ")[0], "")]
            title += [(f"  {value}", f"bold {trace.style}") for (value, _), trace in values]
        if series or not any(len(trace.curve) for trace in panel.traces):
            lines = chart(
                series,
                self._frame,
                width - 2,
                height - 2,
                Reach(panel.from_zero, panel.ceiling and panel.ceiling / panel.unit),
            )
        else:
            lines = centred(
                f"This log does not tell the {self._lens.axis}. Press x for the next axis.",
                width - 2,
                height - 2,
            )
        return box(
            [*title, (panel.suffix, FAINT)],
            lines,
            width,
            height,
            self._lens.describe(self._run) if noted else "",
        )


def sizes(traces: Sequence[Trace], suffix: str = "", ceiling: float | None = None) -> Panel:
    """A panel of bytes, whose axis is in the unit that its title uses."""
    large = ceiling or any(trace.curve.high[-1] >= GIB for trace in traces if len(trace.curve))
    return Panel(traces, figures.size, GIB if large else MIB, True, suffix, ceiling)


def point_cursor(lens: Lens, x: int, panel_width: int) -> None:
    """For a click at a column of a panel."""
    lens.point_at((x - LABEL_WIDTH - 2) / max(panel_width - LABEL_WIDTH - 4, 1))


def axis_wishes(lens: Lens) -> tuple[CurveKey, ...]:
    return ((TOKENS_SEEN, None),) if lens.axis == "tokens" else ()


def overlaid(
    label: str, runs: Sequence[Snapshot], curve_of: Callable[[Snapshot], Curve | None]
) -> list[Trace]:
    """One trace for each run, in a colour that is the run's own in every panel."""
    curves = [(run, curve_of(run), SERIES[index % len(SERIES)]) for index, run in enumerate(runs)]
    drawn = [(run, curve, style) for run, curve, style in curves if curve is not None]
    return [
        Trace(f"{label}: " * (run is drawn[0][0]) + run.name, run, curve, style)
        for run, curve, style in drawn
    ]
