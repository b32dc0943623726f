"""A table that sorts, and that drops its least needed columns on a narrow screen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from tui.draw.lines import Line, fit, list_row
from tui.text.columns import Column, Row
from tui.text.styles import DIM

GAP = 2
# A column of text is cropped to this width before any column is dropped.
MIN_TEXT_WIDTH = 18
GAUGE_WIDTH = 21


@dataclass
class Sort:
    """The title of the column that a table is sorted by, and the direction."""

    title: str | None = None
    reverse: bool = False

    def handle_key(self, key: str, titles: Sequence[str | None]) -> bool:
        if key == "o" and titles:
            self.title = titles[(titles.index(self.title) + 1) % len(titles) if self.title in titles else 0]
        elif key == "O":
            self.reverse = not self.reverse
        return key in ("o", "O")


def table(
    columns: Sequence[Column[Row]],
    rows: Sequence[Row],
    width: int,
    symbol: Callable[[Row], tuple[str, str]],
    highlighted: int | None = None,
    sort: Sort | None = None,
    gauge: tuple[str, Callable[[Row, int], Line]] | None = None,
) -> list[Line]:
    """A header and the rows. If there is space, `gauge` draws a bar after the column with that title."""
    arrows = {sort.title: "↓" if sort.reverse else "↑"} if sort else {}
    texts = {each: [each.title + arrows.get(each.title, ""), *map(each.cell, rows)] for each in columns}
    widths = _fit_columns({column: max(map(cell_len, texts[column])) for column in columns}, width - 2)
    bar_width = min(width - 2 - sum(widths.values()) - GAP * len(widths), GAUGE_WIDTH) - 1
    lines = [[("  ", "")], *([symbol(row), (" ", "")] for row in rows)]
    for column, size in widths.items():
        styles = [DIM, *(column.style(column.value(row)) or "" for row in rows)]
        for y, (line, text, style) in enumerate(zip(lines, texts[column], styles, strict=True)):
            line += fit([(text.rjust(size) if column.numeric else text, style)], size)
            if gauge and column.title == gauge[0] and bar_width >= 3:
                line += [(" ", ""), *fit(gauge[1](rows[y - 1], bar_width) if y else [], bar_width)]
            line.append((" " * GAP, ""))
    return [list_row(line[:-1], width, index == highlighted) for index, line in enumerate(lines, -1)]


def _fit_columns(widths: dict[Column[Row], int], room: int) -> dict[Column[Row], int]:
    while (excess := sum(widths.values()) + GAP * (len(widths) - 1) - room) > 0:
        widest = max(widths, key=lambda column: 0 if column.numeric else widths[column])
        least_needed = max(reversed(widths), key=lambda column: column.drop)
        if not widest.numeric and widths[widest] > MIN_TEXT_WIDTH:
            widths[widest] = max(widths[widest] - excess, MIN_TEXT_WIDTH)
        elif least_needed.drop:
            del widths[least_needed]
        else:
            break
    return widths
