"""A chart: curves over an axis, with its labels, marks and cursor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dmon.snapshot import Floats
from tui.draw import raster, scale
from tui.draw.lines import FAINT, Line, centred
from tui.draw.raster import DOTS_ACROSS, Raster, Reduced
from tui.draw.scale import EARLY_READINGS, Reach, Scale

LABEL_WIDTH = 6
# The room that each label of an axis gets, in columns across and in rows down.
COLUMNS_PER_TICK, ROWS_PER_TICK = 8, 2


@dataclass(frozen=True)
class Series:
    x: Floats
    y: Floats
    style: str
    # The lowest and the highest rank's values, drawn faintly around the line.
    band: tuple[Floats, Floats] | None = None
    # Readings that are few and far between, such as evaluations, show as points.
    points: bool = False


@dataclass(frozen=True)
class Frame:
    """What of the x axis is shown, and how."""

    left: float
    right: float
    label: Callable[[float], str]
    ticks: Callable[[float, float, int], list[float]]
    log: bool = False
    # The share of the visible readings that each smoothed value is the mean of.
    smoothing: float = 0.0
    cursor: float | None = None
    marks: Sequence[tuple[float, str, str]] = ()


def chart(series: Sequence[Series], frame: Frame, width: int, height: int, reach: Reach) -> list[Line]:
    series = [each for each in series if len(each.x)]
    across, down = width - LABEL_WIDTH - 1, height - 1
    if not series or across < 4 or down < 1:
        return centred("too small to draw" if series else "no readings yet", width, height)
    # A log may hold any number at all.
    with np.errstate(all="ignore"):
        return _draw(series, frame, across, down, reach)


def _draw(series: Sequence[Series], frame: Frame, across: int, down: int, reach: Reach) -> list[Line]:
    def reduced(x: Floats, low: Floats, high: Floats) -> Reduced:
        return raster.reduce(x, low, high, frame.left, frame.right, across * DOTS_ACROSS)

    lines = [reduced(each.x, each.y, each.y) for each in series]
    bands = [reduced(each.x, *each.band) if each.band else None for each in series]
    y_scale = Scale.around(_extremes([*lines, *filter(None, bands)]), frame.log, reach)
    if not frame.log and any(each.x[0] >= frame.left and len(each.x) > EARLY_READINGS for each in series):
        y_scale = _without_early_outliers(series, reduced, reach) or y_scale
    canvas = Raster(across, down)

    def draw(low: Floats, high: Floats, style: str) -> None:
        canvas.span(y_scale.share(low), y_scale.share(high), style)

    for each, band in zip(series, bands, strict=True):
        if band and each.band:
            low, high = (_joined(reduced(each.x, edge, edge)) for edge in each.band)
            draw(low[0], high[1], f"{FAINT} {each.style}")
    for each, line in reversed(list(zip(series, lines, strict=True))):
        if each.points and line.filled.sum() < across / 2:
            continue
        smooth = _smoothed(each, frame)
        draw(*_joined(line), each.style if smooth is None else FAINT)
        if smooth is not None:
            draw(*_joined(reduced(smooth[0], smooth[1], smooth[1])), each.style)
    for each, line in zip(series, lines, strict=True):
        _put_signs(canvas, each, line, y_scale, across, down)
    if frame.cursor is not None and frame.left <= frame.cursor <= frame.right:
        for row in range(down):
            canvas.put(_column(frame.cursor, frame, across), row, "┊", "bold", over=False)
    broken = np.flatnonzero(np.any([line.broken for line in lines], axis=0)) // DOTS_ACROSS
    rows = zip(_y_labels(y_scale, down), canvas.lines(), strict=True)
    return [*([(label, FAINT), *line] for label, line in rows), _x_axis(frame, across, broken.tolist())]


def _extremes(reduced: Sequence[Reduced]) -> Floats:
    return np.concatenate([edge for each in reduced for edge in _joined(each)])


def _without_early_outliers(
    series: Sequence[Series], reduced: Callable[[Floats, Floats, Floats], Reduced], reach: Reach
) -> Scale | None:
    later = []
    for each in series:
        rows = slice(0 if each.points or len(each.x) <= EARLY_READINGS else EARLY_READINGS, None)
        low, high = each.band or (each.y, each.y)
        later.append(reduced(each.x[rows], low[rows], high[rows]))
    rest = Scale.around(_extremes(later), False, reach)
    return rest if any(scale.early_outliers(each.y, rest.low, rest.high) for each in series) else None


def _joined(line: Reduced) -> tuple[Floats, Floats]:
    """Each column's lowest and highest value, stretched to meet its neighbours."""
    low = np.fmin(line.low, np.fmin(line.entering, line.leaving))
    return low, np.fmax(line.high, np.fmax(line.entering, line.leaving))


def _smoothed(series: Series, frame: Frame) -> tuple[Floats, Floats] | None:
    first, last = series.x.searchsorted([frame.left, np.nextafter(frame.right, np.inf)])
    if series.points or not (reach := int(np.ceil((last - first) * frame.smoothing / 2))):
        return None
    rows = slice(max(first - reach, 0), last + reach)
    x, y = series.x[rows], series.y[rows]
    finite = np.isfinite(y)
    totals, counts = (np.append(0, np.cumsum(each)) for each in (np.where(finite, y, 0), finite))
    at = np.arange(len(y))
    # The window narrows at the start, where the loss falls fast and a one-sided mean would pull it down.
    reaches = np.minimum(reach, at + rows.start)
    start, stop = np.maximum(at - reaches, 0), np.minimum(at + reaches + 1, len(y))
    return x, np.where(finite, (totals[stop] - totals[start]) / (counts[stop] - counts[start]), np.nan)


def _put_signs(canvas: Raster, series: Series, line: Reduced, y_scale: Scale, across: int, down: int) -> None:
    """Points for sparse readings, and arrows for those that are off the scale."""
    low, high = y_scale.share(line.low), y_scale.share(line.high)
    if (series.points and line.filled.sum() < across / 2) or len(series.x) == 1:
        for dot in np.flatnonzero(np.isfinite(high)).tolist():
            canvas.put(dot // DOTS_ACROSS, _row(high[dot], down), "●", series.style)
    for sign, row, off in (("↑", 0, high > 1.001), ("↓", down - 1, low < -0.001)):
        for dot in np.flatnonzero(off).tolist():
            canvas.put(dot // DOTS_ACROSS, row, sign, f"bold {series.style}")


def _row(share: float, down: int) -> int:
    dots = down * raster.DOTS_DOWN - 1
    return (dots - round(min(max(float(np.nan_to_num(share)), 0.0), 1.0) * dots)) // raster.DOTS_DOWN


def _column(x: float, frame: Frame, across: int) -> int:
    return round((x - frame.left) / (frame.right - frame.left) * (across * DOTS_ACROSS - 1)) // DOTS_ACROSS


def _y_labels(y_scale: Scale, down: int) -> list[str]:
    ticks = y_scale.ticks(max(down // ROWS_PER_TICK, 2))
    texts = scale.labels(ticks)
    if max(map(len, texts)) > LABEL_WIDTH:
        texts = [_narrowed(tick, text) for tick, text in zip(ticks, texts, strict=True)]
    rows = [" " * LABEL_WIDTH + "│"] * down
    for share, text in zip(y_scale.share(np.array(ticks)).tolist(), texts, strict=True):
        rows[_row(share, down)] = text.rjust(LABEL_WIDTH) + "┤"
    return rows


def _narrowed(tick: float, text: str) -> str:
    spellings = (
        text,
        text.replace("0.", ".", 1) if abs(tick) < 1 else text,
        *(f"{tick:.{n}g}" for n in (5, 4, 3)),
    )
    short = (*spellings, *(f"{tick:.{n}e}" for n in (1, 0)))
    fitting = (each.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e") for each in short)
    return next((each for each in fitting if len(each) <= LABEL_WIDTH), "")


def _x_axis(frame: Frame, across: int, broken: list[int]) -> Line:
    cells = [("─", FAINT)] * across
    for x, sign, style in frame.marks:
        if frame.left <= x <= frame.right:
            cells[_column(x, frame, across)] = (sign, style)
    for column in broken:
        cells[column] = ("×", "bold red")
    free_from = 0
    for tick in frame.ticks(frame.left, frame.right, max(across // COLUMNS_PER_TICK, 2)):
        text, column = frame.label(tick), _column(tick, frame, across)
        # A label gives way to a mark, but stays at its tick: on it, or just before or after.
        for start in (column - len(text) // 2, column + 1, column - len(text)):
            start = min(max(start, 0), across - len(text))
            if start >= free_from and all(sign == "─" for sign, _ in cells[start : start + len(text)]):
                cells[start : start + len(text)] = [(char, FAINT) for char in text]
                free_from = start + len(text) + 1
                break
    return [(" " * LABEL_WIDTH + "└", FAINT), *cells]
