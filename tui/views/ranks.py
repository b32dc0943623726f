"""All ranks, as a table that sorts or as a grid of hosts."""

from dmon.snapshot import RankView, Snapshot
from tui import tables
from tui.draw.lines import FAINT, Line, box, centred
from tui.draw.table import Cursor
from tui.tables import Column
from tui.views.rank_detail import RankDetail
from tui.views.rank_grid import Grid, grid
from tui.views.rank_table import all_rows, rank_table
from tui.views.view import Stage, View

# A job with more ranks than this opens as a grid.
MOST_RANKS_AS_TABLE = 64


class Ranks(View):
    name = "ranks"

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._cursor, self._grid_top = Cursor(), Cursor()
        self._order, self._falling = "rank", False
        self._as_grid: bool | None = None
        self._rows: list[RankView] = []
        self._columns: list[Column[RankView]] = []
        self._grid: Grid | None = None

    def draw(self, run: Snapshot, width: int, height: int) -> list[Line]:
        rows = all_rows(run)
        if not rows:
            return centred("The ranks show once the history has been read.", width, height)
        self._columns = tables.with_values(tables.RANK_COLUMNS, rows)
        column = next((each for each in self._columns if each.title == self._order), self._columns[0])
        as_grid = len(rows) > MOST_RANKS_AS_TABLE if self._as_grid is None else self._as_grid
        self._rows = rows if as_grid else tables.sorted_by(column, rows, self._falling)
        visible = self._cursor.visible(len(rows), height - 2)
        if as_grid:
            return self._draw_grid(run, column, width, height)
        self._grid = None
        shown = self._rows[visible.start : visible.stop]
        lines = rank_table(run, shown, width, self._cursor.row - visible.start, (column.title, self._falling))
        if len(shown) < len(rows):
            lines.append([(f"  rows {visible.start + 1:,} to {visible.stop:,} of {len(rows):,}", FAINT)])
        return lines

    def hints(self) -> list[tuple[str, str]]:
        mode = (
            [("g", "table"), ("o", "reading")]
            if self._grid
            else [("g", "grid"), ("o", "sort"), ("O", "reverse")]
        )
        return [("enter", "open"), *mode]

    def press(self, key: str) -> bool:
        if key == "g":
            self._as_grid = self._grid is None
            self._cursor.row = 0
        elif key == "o" and self._columns:
            titles = [
                c.title
                for c in self._columns
                if not self._grid or c.title == "rank" or (c.numeric and c.title != "gpu")
            ]
            self._order = titles[
                (titles.index(self._order) + 1) % len(titles) if self._order in titles else 0
            ]
        elif key == "O":
            self._falling = not self._falling
        elif key == "enter":
            self._open()
        elif self._grid and key in ("left", "right", "up", "down"):
            by = {"left": -1, "right": 1, "up": -self._grid.stride, "down": self._grid.stride}[key]
            self._cursor.row = min(max(self._cursor.row + by, 0), len(self._rows) - 1)
        else:
            return self._cursor.press(key, len(self._rows))
        return True

    def click(self, x: int, y: int) -> None:
        row = (
            self._grid.cells.get((x - 1, y - 1 + self._grid_top.top))
            if self._grid
            else self._cursor.top + y - 1
        )
        if row == self._cursor.row:
            self._open()
        elif row is not None and 0 <= row < len(self._rows):
            self._cursor.row = row

    def _open(self) -> None:
        if self._rows and (rank := self._rows[min(self._cursor.row, len(self._rows) - 1)].rank) >= 0:
            detail = self.stage.show(RankDetail.name)
            assert isinstance(detail, RankDetail)
            detail.rank = rank

    def _draw_grid(self, run: Snapshot, column: Column[RankView], width: int, height: int) -> list[Line]:
        inner = max(height - 4, 1)
        self._grid = drawn = grid(run, self._rows, column, self._cursor.row, width - 2, inner)
        self._grid_top.row = drawn.cursor_line
        visible = self._grid_top.visible(len(drawn.lines), inner)
        lines = drawn.lines[visible.start : visible.stop]
        title = [
            (column.title if column.numeric and column.title != "rank" else "state", "bold"),
            (" by host   ", ""),
            *drawn.legend,
        ]
        note = "↑↓ scroll to more hosts" if len(visible) < len(drawn.lines) else ""
        return [
            *box(title, lines, width, inner + 2, note),
            *rank_table(run, [self._rows[self._cursor.row]], width),
        ]
