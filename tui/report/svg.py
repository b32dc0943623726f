"""Draws a report's charts as inline SVG."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

import numpy as np

from dmon.actions.report import Plot
from dmon.snapshot import Floats
from tui.charts.scale import Scale
from tui.charts.ticks import Multiples, count_ticks, round_gaps, tick_label
from tui.report.blocks import Chart, Charts, shown
from tui.text.styles import EVENT_SYMBOLS

NOT_FINITE = "×"
# The size of one run's chart, and of one that overlays runs. Then the margins around the curves.
SIZE, OVERLAY_SIZE = (380, 220), (560, 340)
LEFT, RIGHT, TOP, BOTTOM = 52, 16, 16, 36
X_TICKS, Y_TICKS = 6, 6
# They read on a light and on a dark background. After the last, the lines are dashed.
COLOURS = (
    "#2b7bdb",
    "#e8710a",
    "#1fa05a",
    "#d6336c",
    "#8a5cd6",
    "#12a3b4",
    "#b59a00",
    "#8c6a54",
    "#d662c9",
    "#7f8a96",
)
# A curve of so few readings shows each as a dot.
MAX_DOTS = 30
# An overlaid run that rises this many times the usual run's range above it is cut off there.
OUTLIER_RANGES = 1


@dataclass(frozen=True)
class _Frame:
    """Turns steps and values into places in the picture."""

    width: int
    height: int
    steps: Scale
    values: Scale

    def x(self, steps: Floats) -> Floats:
        return LEFT + np.clip(self.steps.share(steps), 0, 1) * (self.width - LEFT - RIGHT)

    def y(self, values: Floats) -> Floats:
        share = self.values.share(np.clip(values, self.values.low, self.values.high))
        return self.height - BOTTOM - share * (self.height - TOP - BOTTOM)

    def points(self, steps: Floats, values: Floats) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(self.x(steps), self.y(values), strict=True))


def chart(drawn: Chart, block: Charts) -> str:
    plots, is_overlay = list(drawn.plots.values()), bool(block.legend)
    everything = [plot for each in block.charts for plot in each.plots.values()]
    steps = np.concatenate([part for plot in everything for part in (plot.step, plot.not_finite)])
    spans = [plot.mean if is_overlay else np.append(plot.low, plot.high) for plot in plots]
    values = np.concatenate(spans)
    limit = _limit(spans) if is_overlay else np.inf
    x = Scale.around(steps, False, False, None)
    y = Scale.around(np.minimum(values, limit), False, plots[0].from_zero, None)
    frame = _Frame(*(OVERLAY_SIZE if is_overlay else SIZE), x, y)
    note = "; higher values are drawn at the top" * bool((values > limit).any())
    parts = [*_axes(frame, block.step_unit + note), *_events(frame, block.events)]
    # The first is drawn last, and so on top.
    for place, (label, plot) in reversed(list(enumerate(drawn.plots.items()))):
        parts += _curve(
            frame, label, plot, block.legend.index(label) if is_overlay else place, not is_overlay
        )
    title = escape(shown(drawn.title))
    opening = f'<svg viewBox="0 0 {frame.width} {frame.height}" role="img" aria-label="{title}">'
    return "".join([opening, *parts, "</svg>"])


def swatch(place: int) -> str:
    return f'<svg width="26" height="10"><path d="M0 5H26" stroke-width="3" {_stroke(place)}/></svg>'


def _stroke(place: int) -> str:
    dashes = ' stroke-dasharray="6 3"' * (place // len(COLOURS) % 2)
    return f'stroke="{COLOURS[place % len(COLOURS)]}"{dashes}'


def _limit(spans: list[Floats]) -> float:
    ranges = np.array([(each.min(), each.max()) for each in spans if len(each)])
    if len(ranges) < 3:
        return np.inf
    low, high = np.sort(ranges, axis=0)[len(ranges) // 2].tolist()
    return float(high + OUTLIER_RANGES * max(high - low, abs(high)))


def _axes(frame: _Frame, x_title: str) -> Iterator[str]:
    low, high, right = frame.values.low, frame.values.high, frame.width - RIGHT
    for tick in Multiples(next(round_gaps((high - low) / Y_TICKS))).between(low, high):
        y = frame.y(np.array(tick))
        yield f'<path d="M{LEFT} {y:.1f}H{right}" stroke="#8884"/>'
        yield f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{tick_label(tick)}</text>'
    low, high, bottom = frame.steps.low, frame.steps.high, frame.height - BOTTOM
    yield f'<path d="M{LEFT} {TOP}V{bottom}H{right}" fill="none" stroke="#888"/>'
    for tick in count_ticks(low, high, (high - low) / X_TICKS):
        x = frame.x(np.array(tick))
        yield f'<path d="M{x:.1f} {bottom}v4" stroke="#888"/>'
        yield f'<text x="{x:.1f}" y="{bottom + 17}" text-anchor="middle">{tick_label(tick)}</text>'
    yield f'<text x="{right}" y="{frame.height - 4}" text-anchor="end" opacity=".6">{escape(x_title)}</text>'


def _events(frame: _Frame, events: list[tuple[int, str]]) -> Iterator[str]:
    for step, kind in events:
        x = frame.x(np.array(float(step)))
        yield f'<path d="M{x:.1f} {TOP}V{frame.height - BOTTOM}" stroke="#888" stroke-dasharray="2 3"/>'
        yield f'<text x="{x:.1f}" y="{TOP - 4}" text-anchor="middle">{EVENT_SYMBOLS[kind][0]}</text>'


def _curve(frame: _Frame, label: str, plot: Plot, place: int, has_band: bool) -> Iterator[str]:
    colour = COLOURS[place % len(COLOURS)]
    yield f'<g class="curve" fill="{colour}"><title>{escape(shown(label))}</title>'
    if has_band and (plot.low != plot.high).any():
        outline = frame.points(np.append(plot.step, plot.step[::-1]), np.append(plot.high, plot.low[::-1]))
        yield f'<polygon points="{outline}" opacity=".3" stroke="{colour}"/>'
    line = frame.points(plot.step, plot.mean)
    yield f'<polyline points="{line}" fill="none" stroke-width="1.6" {_stroke(place)}/>'
    if len(plot.step) <= MAX_DOTS:
        places = zip(frame.x(plot.step), frame.y(plot.mean), strict=True)
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.2"/>' for x, y in places)
    # One mark in each stretch of its own width.
    for x in np.unique(np.round(frame.x(plot.not_finite) / 8) * 8):
        yield f'<text x="{x - 4:.0f}" y="{TOP + 12}" style="fill: {colour}">{NOT_FINITE}</text>'
    yield "</g>"
