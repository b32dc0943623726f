"""A line for each run under the paths: pick one, or lay several over each other."""

from pathlib import Path

from dmon import words
from dmon.live import ViewRequest
from dmon.snapshot import Snapshot
from tui import tables
from tui.draw.lines import STATE_STYLES, Line, box, centred
from tui.draw.table import Cursor, table
from tui.tables import RunLine
from tui.views.view import Stage, View


class Picker(View):
    name = "runs"

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._cursor = Cursor()
        # With no order, the most recently active run comes first.
        self._order: str | None = None
        self._falling = False
        self._titles: list[str] = []
        self._paths: list[Path] = []

    def draw(self, run: Snapshot, width: int, height: int) -> list[Line]:
        update = self.stage.update
        if not update.listing:
            return centred("Reading the runs ...", width, height)
        lines = [RunLine.of(each) for each in update.listing]
        columns = tables.with_values(tables.run_columns(lines), lines)
        self._titles = [column.title for column in columns]
        if self._order in self._titles:
            lines = tables.sorted_by(columns[self._titles.index(self._order)], lines, self._falling)
        self._paths = [line.path for line in lines]
        visible = self._cursor.visible(len(lines), height - 3)
        signs = {
            **{each.path: ("+", "bold magenta") for each in update.overlay},
            run.path: ("▸", "bold cyan"),
        }
        rows = table(
            columns,
            lines[visible.start : visible.stop],
            width - 2,
            sign=lambda line: signs.get(line.path, (" ", "")),
            style=lambda column, line: STATE_STYLES.get(line.state, "") if column.title == "state" else "",
            cursor=self._cursor.row - visible.start,
            sorted_by=(self._order, self._falling) if self._order else None,
        )
        note = f"reading {update.unlisted:,} more" if update.unlisted else "▸ shown  + laid over it"
        return box([(words.counted(len(lines), "run"), "bold")], rows, width, height, note)

    def hints(self) -> list[tuple[str, str]]:
        return [("enter", "open"), ("space", "overlay"), ("o", "sort"), ("O", "reverse"), ("esc", "back")]

    def wishes(self) -> ViewRequest:
        return ViewRequest(listing=True)

    def press(self, key: str) -> bool:
        path = self._paths[min(self._cursor.row, len(self._paths) - 1)] if self._paths else None
        if key == "enter" and path:
            self.stage.monitor.select(path)
            self.stage.lens.reset()
            self.stage.show("overview")
        elif key == "space" and path:
            self.stage.monitor.toggle_overlay(path)
        elif key == "o":
            orders = [None, *self._titles]
            self._order = orders[
                (orders.index(self._order) + 1) % len(orders) if self._order in orders else 0
            ]
        elif key == "O":
            self._falling = not self._falling
        elif key in ("escape", "r"):
            self.stage.show("overview")
        else:
            return self._cursor.press(key, len(self._paths))
        return True

    def click(self, x: int, y: int) -> None:
        if 0 <= (row := self._cursor.top + y - 2) < len(self._paths):
            if row == self._cursor.row:
                self.press("enter")
            self._cursor.row = row
