"""A table that sorts, and that drops its least needed columns on a narrow screen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from rich.cells import cell_len

from tui.draw.lines import Line, fit, progress_bar
from tui.text.columns import Column, Row
from tui.text.styles import DIM

GAP = 2
# A column of text is cropped to this width before any column is dropped.
MIN_TEXT_WIDTH = 18
# With the space before it. Columns are dropped to keep the least width, but not those that are most needed.
MIN_GAUGE_WIDTH, GAUGE_WIDTH = 7, 21
DROP_FOR_GAUGE = 4
# The shares from which a gauge changes colour.
FULL, NEARLY_FULL = 0.95, 0.85


@dataclass
class Sort(Generic[Row]):
    """The column that a table is sorted by, and the direction."""

    column: Column[Row] | None = None
    reverse: bool = False

    def order(self, rows: Sequence[Row]) -> list[Row]:
        """Unknown values and NaN come last, whichever the direction."""
        if not (column := self.column):
            return list(rows)

        def is_known(row: Row) -> bool:
            value = column.value(row)
            return value is not None and not (isinstance(value, float) and math.isnan(value))

        known = sorted(filter(is_known, rows), key=column.value, reverse=self.reverse)
        return known + [row for row in rows if not is_known(row)]

    def handle_key(self, key: str, choices: Sequence[Column[Row] | None]) -> bool:
        if key == "o" and choices:
            following = choices.index(self.column) + 1 if self.column in choices else 0
            self.column = choices[following % len(choices)]
        elif key == "O":
            self.reverse = not self.reverse
        return key in ("o", "O")


def table(
    columns: Sequence[Column[Row]], rows: Sequence[Row], symbols: Line, width: int, sort: Sort[Row] | None
) -> list[Line]:
    """A header, and each row after its symbol."""
    arrows = {sort.column: "↓" if sort.reverse else "↑"} if sort else {}
    texts = {each: [each.title + arrows.get(each, ""), *map(each.cell, rows)] for each in columns}
    gauges = {each: list(map(each.gauge, rows)) for each in columns if each.gauge}
    gauges = {each: shares for each, shares in gauges.items() if any(share is not None for share in shares)}
    widths = {column: max(map(cell_len, texts[column])) for column in columns}
    if gauges:
        widths = _fit_columns(widths, width - 2 - MIN_GAUGE_WIDTH, DROP_FOR_GAUGE)
    widths = _fit_columns(widths, width - 2)
    bar_width = min(width - 2 - sum(widths.values()) - GAP * (len(widths) - 1), GAUGE_WIDTH) - 1
    lines = [[("  ", "")], *([symbol, (" ", "")] for symbol in symbols)]
    for column, size in widths.items():
        styles = [DIM, *(column.style(column.value(row)) or "" for row in rows)]
        shares = [None, *gauges.get(column, [None] * len(rows))]
        for line, text, style, share in zip(lines, texts[column], styles, shares, strict=True):
            line += fit([(text.rjust(size) if column.numeric else text, style)], size)
            if column in gauges and bar_width >= 3:
                line += [(" ", ""), *fit([] if share is None else gauge(share, bar_width), bar_width)]
            line.append((" " * GAP, ""))
    return [fit(line[:-1], width) for line in lines]


def gauge(share: float, width: int) -> Line:
    """How full something is. Empty for a share that cannot be one."""
    # Rounding does not fill the last cell, since a full bar says that there is no room left.
    drawn = share if share >= FULL else min(share, 1 - 1 / width)
    return progress_bar(drawn, width, gauge_colour(share)) if 0 <= share < 2 else []


def gauge_colour(share: float) -> str:
    return "red" if share >= FULL else "yellow" if share >= NEARLY_FULL else "blue"


def _fit_columns(widths: dict[Column[Row], int], room: int, least_drop: int = 1) -> dict[Column[Row], int]:
    while (excess := sum(widths.values()) + GAP * (len(widths) - 1) - room) > 0:
        texts = [column for column in widths if column.may_crop and not column.numeric]
        widest = max(texts, key=widths.__getitem__, default=None)
        least_needed = max(reversed(widths), key=lambda column: column.drop)
        if widest and widths[widest] > MIN_TEXT_WIDTH:
            widths[widest] = max(widths[widest] - excess, MIN_TEXT_WIDTH)
        elif least_needed.drop >= least_drop:
            del widths[least_needed]
        else:
            break
    return widths
