"""Draws one chart: its series, its axes, the run's events and the cursor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dmon.snapshot import Floats
from tui.charts.raster import DOTS_ACROSS, Bins, Raster, bin_series
from tui.charts.scale import Scale
from tui.charts.ticks import LABEL_WIDTH, tick_label
from tui.draw.lines import Line, block, simplify
from tui.text.styles import DIM

# The least number of columns from one tick of the x axis to the next, and between their labels.
COLUMNS_PER_TICK, COLUMNS_BETWEEN_LABELS = 6, 3
MIN_PLOT_WIDTH = 4
# The first readings are left off the scale when they would squeeze all the others into this share of it.
EARLY_READINGS, SQUEEZED_SHARE = 3, 0.1


@dataclass(frozen=True)
class Marks:
    """How one of several runs' lines is told from the others."""

    symbol: tuple[str, str]
    # Where the symbol stands, as shares of the line's visible length.
    places: Sequence[float]
    on_top: bool = False
    # It hides the lines that it crosses, so that it can be followed among many.
    hides: bool = False
    # False for a line that would flatten the others, and is left to run off the scale.
    on_scale: bool = True


@dataclass(frozen=True)
class Series:
    """The points of one line, in the units of the axes."""

    x: Floats
    y: Floats
    style: str
    # The lowest and the highest rank's values, drawn dimly around the line.
    band: tuple[Floats, Floats] | None = None
    # Draw points instead of a line while the readings are sparse, as evaluations are.
    points: bool = False
    marks: Marks | None = None


@dataclass(frozen=True)
class Axes:
    """The visible range of x, its ticks and labels, and how y is scaled."""

    left: float
    right: float
    label: Callable[[float], str]
    # Gives the ticks of a range, at least this far apart.
    ticks: Callable[[float, float, float], list[float]]
    log: bool = False
    # The share of the visible readings that each smoothed value is the mean of.
    smoothing: float = 0.0
    cursor: float | None = None
    # The x of each event, with its symbol and style.
    events: Sequence[tuple[float, tuple[str, str]]] = ()
    # Whether a linear y axis starts at zero, and a limit that it then includes, as a dashed line.
    from_zero: bool = False
    ceiling: float | None = None

    def bins(self, x: Floats, low: Floats, high: Floats, width: int) -> Bins:
        return bin_series(x, low, high, self.left, self.right, width * DOTS_ACROSS)

    def column_of(self, x: float, width: int) -> int:
        return round((x - self.left) / (self.right - self.left) * (width * DOTS_ACROSS - 1)) // DOTS_ACROSS


# A log may hold any number at all.
@np.errstate(all="ignore")
def chart(series: Sequence[Series], axes: Axes, width: int, height: int) -> list[Line]:
    """The last line holds the x axis's labels within a rule, to serve as the bottom of a box."""
    margin = LABEL_WIDTH
    if not series or width - margin - 1 < MIN_PLOT_WIDTH or height < 3:
        return no_chart("too small to draw" if series else "no readings yet", width, height)
    raster = Raster(width - margin - 1, height - 2)

    def bins(x: Floats, y: Floats) -> Bins:
        return axes.bins(x, y, y, raster.width)

    def fill(lower: Bins, upper: Bins, style: str, hides: bool = False) -> None:
        raster.fill(scale.share(lower.bottom), scale.share(upper.top), style, hides)

    # The first is drawn last.
    series = sorted(series, key=lambda each: not (each.marks and each.marks.on_top))
    lines = [(each, bins(each.x, each.y)) for each in series]
    on_scale = [(each, line) for each, line in lines if not each.marks or each.marks.on_scale]
    scale = _y_scale(on_scale or lines, axes, raster.width).with_ticks(raster.height)
    labels = {row: tick_label(tick) for row, tick in scale.ticks.items()}
    if (margin := max([margin, *map(len, labels.values())])) > LABEL_WIDTH:
        if width - margin - 1 < MIN_PLOT_WIDTH:
            return no_chart("too small to draw", width, height)
        raster = Raster(width - margin - 1, raster.height)
        lines = [(each, bins(each.x, each.y)) for each in series]
    if axes.ceiling and scale.low < axes.ceiling <= scale.high:
        dashes = np.where(np.arange(raster.width * DOTS_ACROSS) % 4 < 2, axes.ceiling, np.nan)
        raster.fill(scale.share(dashes), scale.share(dashes), DIM)
    for each in series:
        if each.band:
            fill(bins(each.x, each.band[0]), bins(each.x, each.band[1]), f"{DIM} {each.style}")
    drawn = []
    for each, line in reversed(lines):
        if smoothed := _smoothed(each, axes):
            # Several runs' raw readings would cover the chart.
            if not each.marks:
                fill(line, line, DIM)
            line = bins(*smoothed)
        if each.marks and not each.marks.on_scale:
            line = replace(line, bottom=np.where(line.bottom > scale.high, np.nan, line.bottom))
        if not _is_sparse(each, line, raster):
            fill(line, line, each.style, hides=bool(each.marks and each.marks.hides))
        drawn.append((each.marks, line))
    for each, line in lines:
        _put_symbols(raster, each, line, scale)
    _put_marks(raster, drawn, scale)
    if axes.cursor is not None and axes.left <= axes.cursor <= axes.right:
        for row in range(raster.height):
            raster.put(axes.column_of(axes.cursor, raster.width), row, "┊", "bold", overwrite=False)
    own = [line.non_finite for each, line in lines if not each.marks or each.marks.on_top]
    non_finite = np.flatnonzero(np.any(own, axis=0)) // DOTS_ACROSS
    y_axis = [f"{labels[row]}┤" if row in labels else "│" for row in reversed(range(raster.height))]
    rows = [[(y.rjust(margin + 1), DIM), *line] for y, line in zip(y_axis, raster.lines(), strict=True)]
    return [*rows, *_x_axis(axes, margin, raster.width, non_finite.tolist())]


def no_chart(reason: str, width: int, height: int) -> list[Line]:
    """A sentence in place of a chart, above the same rule."""
    return [*block(reason, width, height - 1), [("─" * width, DIM)]]


def _y_scale(lines: Sequence[tuple[Series, Bins]], axes: Axes, width: int) -> Scale:
    """Covers all that is visible, except first readings that would flatten the rest of the curve."""

    def around(binned: list[Bins]) -> Scale:
        values = np.concatenate([edge for each in binned for edge in (each.bottom, each.top)])
        return Scale.around(values, axes.log, axes.from_zero, axes.ceiling)

    def without_early_readings(series: Series) -> Bins:
        first = 0 if series.points or len(series.x) <= EARLY_READINGS else EARLY_READINGS
        low, high = series.band or (series.y, series.y)
        return axes.bins(series.x[first:], low[first:], high[first:], width)

    if not axes.log and any(each.x[0] >= axes.left and len(each.x) > EARLY_READINGS for each, _ in lines):
        later = around([without_early_readings(each) for each, _ in lines])
        if any(_would_flatten(each.y, later) for each, _ in lines):
            return later
    bands = [axes.bins(each.x, *each.band, width) for each, _ in lines if each.band]
    return around([line for _, line in lines] + bands)


def _would_flatten(values: Floats, later: Scale) -> bool:
    early = values[:EARLY_READINGS]
    whole = max(np.fmax.reduce(early), later.high) - min(np.fmin.reduce(early), later.low)
    return bool(len(values) > 3 * EARLY_READINGS and 0 < later.high - later.low < SQUEEZED_SHARE * whole)


def _is_sparse(series: Series, line: Bins, raster: Raster) -> bool:
    return series.points and line.filled.sum() < raster.width / 2


def _smoothed(series: Series, axes: Axes) -> tuple[Floats, Floats] | None:
    """A centred moving average of the visible readings. None if smoothing is off."""
    first, last = series.x.searchsorted([axes.left, np.nextafter(axes.right, np.inf)])
    if series.points or not (radius := int(np.ceil((last - first) * axes.smoothing / 2))):
        return None
    rows = slice(max(first - radius, 0), last + radius)
    x, y = series.x[rows], series.y[rows]
    finite = np.isfinite(y)
    totals, counts = (np.append(0, np.cumsum(each)) for each in (np.where(finite, y, 0), finite))
    at = np.arange(len(y))
    # The window narrows at the start, where the loss falls fast and a one-sided mean would pull it down.
    radii = np.minimum(radius, at + rows.start)
    start, stop = np.maximum(at - radii, 0), np.minimum(at + radii + 1, len(y))
    return x, np.where(finite, (totals[stop] - totals[start]) / (counts[stop] - counts[start]), np.nan)


def _put_symbols(raster: Raster, series: Series, line: Bins, scale: Scale) -> None:
    """Points for sparse readings, and arrows for those that are off the scale."""
    low, high = scale.share(line.low), scale.share(line.high)
    if _is_sparse(series, line, raster) or len(series.x) == 1:
        for dot in np.flatnonzero(np.isfinite(high)).tolist():
            raster.put(dot // DOTS_ACROSS, raster.row_of(high[dot]), "●", series.style)
    for arrow, row, off_scale in (("↑", 0, high > 1.001), ("↓", raster.height - 1, low < -0.001)):
        dots = np.flatnonzero(off_scale).tolist()
        for dot in dots[:1] if series.marks and not series.marks.on_scale else dots:
            raster.put(dot // DOTS_ACROSS, row, arrow, f"bold {series.style}")


def _put_marks(raster: Raster, lines: Sequence[tuple[Marks | None, Bins]], scale: Scale) -> None:
    """The line on top comes last. A mark moves along its line until it is clear of that one and of others."""
    taken: set[tuple[int, int]] = set()
    for marks, line in reversed(lines):
        if not marks:
            continue
        heights = scale.share((line.bottom + line.top) / 2)
        dots = np.flatnonzero((heights >= 0) & (heights <= 1))
        cells = list(zip((dots // DOTS_ACROSS).tolist(), raster.rows_of(heights[dots]), strict=True))
        for place in marks.places:
            nearest = np.argsort(abs(np.arange(len(cells)) - place * len(cells))).tolist()
            if cell := next((cells[at] for at in nearest if cells[at] not in taken), None):
                raster.put(cell[0], cell[1], *marks.symbol)
                taken |= {(cell[0] + offset, cell[1]) for offset in (-1, 0, 1)}
        taken |= set(cells if marks.hides else ())


def _x_axis(axes: Axes, margin: int, width: int, non_finite: list[int]) -> list[Line]:
    """The axis with its ticks and the run's events, and below it the labels, which no event displaces."""
    cells, rule = [("─", DIM)] * width, "─" * (margin + 1 + width)
    for column, text in _x_labels(axes, width):
        cells[column] = ("┬", DIM)
        start = max(min(margin + column - (len(text) - 1) // 2, len(rule) - len(text) - 1), 0)
        rule = f"{rule[:start]} {text} {rule[start + len(text) + 2 :]}"[: len(rule)]
    for x, symbol in axes.events:
        if axes.left <= x <= axes.right:
            cells[axes.column_of(x, width)] = symbol
    for column in non_finite:
        cells[column] = ("×", "bold red")
    return [[(" " * margin + "└", DIM), *simplify(cells)], [(rule, DIM)]]


def _x_labels(axes: Axes, width: int) -> list[tuple[int, str]]:
    """As many ticks as leave room for their labels, each with its column."""
    columns = COLUMNS_PER_TICK
    while columns < 2 * width:
        ticks = axes.ticks(axes.left, axes.right, (axes.right - axes.left) / (width - 0.5) * columns)
        labels = [(axes.column_of(tick, width), axes.label(tick)) for tick in ticks]
        longest = max((len(text) for _, text in labels), default=0)
        # The last label may have to move left by half its length, to stay within the chart.
        if (needed := longest + max(COLUMNS_BETWEEN_LABELS, longest // 2 + 2)) <= columns:
            return labels
        columns = needed
    return []
