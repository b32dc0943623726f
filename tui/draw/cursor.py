"""The cursor of a list or a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from tui.draw.lines import Line, fit
from tui.text.columns import Row
from tui.text.styles import CURSOR


@dataclass
class Cursor(Generic[Row]):
    """The highlighted one of the rows that were last drawn, and the scrolling that keeps it on screen."""

    rows: Sequence[Row] = ()
    index: int = 0
    # The first row on screen, and how many fit there.
    top: int = 0
    page: int = 1

    @property
    def row(self) -> Row:
        return self.rows[self.index]

    def show(self, rows: Sequence[Row], page: int) -> Sequence[Row]:
        """Take these rows, and return those that are on screen."""
        self.rows, self.page = rows, max(page, 1)
        self.move(0)
        self.top = max(min(max(self.top, self.index - self.page + 1), self.index, len(rows) - self.page), 0)
        return rows[self.top : self.top + self.page]

    def highlight(self, lines: list[Line], width: int, header_lines: int = 0) -> list[Line]:
        """Given a line for each row on screen, highlight the cursor's."""
        at = header_lines + self.index - self.top
        return [*lines[:at], [(text, CURSOR) for text, _ in fit(lines[at], width)], *lines[at + 1 :]]

    def move(self, by: int) -> None:
        self.index = max(min(self.index + by, len(self.rows) - 1), 0)

    def handle_key(self, key: str) -> bool:
        moves = line_keys(self.page) | {"home": -len(self.rows), "end": len(self.rows)}
        self.move(moves.get(key, 0))
        return key in moves

    def handle_click(self, index: int) -> bool:
        """Move to this row. Returns whether it was highlighted already, in which case the click opens it."""
        again = index == self.index
        if 0 <= index < len(self.rows):
            self.index = index
        return again


def line_keys(page: int) -> dict[str, int]:
    """How many lines each key moves by."""
    return {"up": -1, "down": 1, "k": -1, "j": 1, "pageup": -page, "pagedown": page}
