"""A table that drops its least needed columns where room is short, and the cursor that moves
through a list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from tui.draw.lines import CURSOR, FAINT, Line, fit, styled
from tui.tables import Column, Row

GAP = 2
# A column of text is cut to this width before any column is dropped.
NARROWEST_TEXT = 18


@dataclass
class Cursor:
    row: int = 0
    # The first row on screen, and how many fit there.
    top: int = 0
    page: int = 1

    def press(self, key: str, rows: int) -> bool:
        moves = {"up": -1, "down": 1, "k": -1, "j": 1, "pageup": -self.page, "pagedown": self.page}
        moves |= {"home": -rows, "end": rows}
        self.row = min(max(self.row + moves.get(key, 0), 0), max(rows - 1, 0))
        return key in moves

    def visible(self, rows: int, page: int) -> range:
        self.page = max(page, 1)
        self.row = min(self.row, max(rows - 1, 0))
        self.top = max(min(max(self.top, self.row - self.page + 1), self.row, rows - self.page), 0)
        return range(self.top, min(self.top + self.page, rows))


def table(
    columns: Sequence[Column[Row]],
    rows: Sequence[Row],
    width: int,
    *,
    sign: Callable[[Row], tuple[str, str]],
    style: Callable[[Column[Row], Row], str],
    after: tuple[str, int, Callable[[Row, int], Line]] | None = None,
    cursor: int | None = None,
    sorted_by: tuple[str, bool] | None = None,
) -> list[Line]:
    """A header and the rows.

    `after` puts a drawing, of some width at most, after the column with that title.
    """
    titles = {column: column.title for column in columns}
    for column in (column for column in columns if sorted_by and column.title == sorted_by[0]):
        titles[column] += "↓" if sorted_by and sorted_by[1] else "↑"
    cells = {column: [column.cell(row) for row in rows] for column in columns}
    widths = _fitted(
        {column: max(map(cell_len, [titles[column], *cells[column]])) for column in columns}, width - 2
    )
    room = min(width - 2 - sum(widths.values()) - GAP * len(widths), after[1]) if after else 0

    def line_of(index: int | None) -> Line:
        line = [("  ", "")] if index is None else [sign(rows[index]), (" ", "")]
        for column, size in widths.items():
            text = titles[column] if index is None else cells[column][index]
            look = FAINT if index is None else style(column, rows[index])
            line += [*fit([(text.rjust(size) if column.numeric else text, look)], size), (" " * GAP, "")]
            if after and column.title == after[0] and room >= 4:
                line[-1:] = [
                    (" ", ""),
                    *fit([] if index is None else after[2](rows[index], room - 1), room - 1),
                    line[-1],
                ]
        line = fit(line[:-1], width)
        return styled(line, CURSOR) if index is not None and index == cursor else line

    return [line_of(None), *map(line_of, range(len(rows)))]


def _fitted(widths: dict[Column[Row], int], room: int) -> dict[Column[Row], int]:
    while (excess := sum(widths.values()) + GAP * (len(widths) - 1) - room) > 0:
        widest = max(widths, key=lambda column: 0 if column.numeric else widths[column])
        spare = max(reversed(widths), key=lambda column: column.spare)
        if not widest.numeric and widths[widest] > NARROWEST_TEXT:
            widths[widest] = max(widths[widest] - excess, NARROWEST_TEXT)
        elif spare.spare:
            del widths[spare]
        else:
            break
    return widths
