"""Tab 2, the ranks."""

from dmon.live import ViewRequest
from dmon.snapshot import CurveKey, RankView, Snapshot
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, box
from tui.draw.table import Sort
from tui.text.columns import Column
from tui.text.styles import DIM
from tui.text.tables import RANK, gpu_rows, rank_columns
from tui.views.rank_curves import MIN_ROWS, RankCurves
from tui.views.rank_grid import RankGrid, rank_grid, shades
from tui.views.rank_table import rank_table
from tui.views.view import FooterKeys, ScreenState, View

# A job with more ranks than this opens as a grid.
MAX_TABLE_RANKS = 64


class RanksTab(View):
    """All ranks, as a sortable table with their curves in the space below it, or as a grid of hosts."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._cursor: Cursor[RankView] = Cursor()
        self._sort = Sort(RANK)
        self._columns: list[Column[RankView]] = []
        # None until the user chooses.
        self._as_grid: bool | None = None
        # The grid, while it is shown, and the line of it that the cursor is on.
        self._grid: RankGrid | None = None
        self._grid_line: Cursor[Line] = Cursor()
        # Those that are charted below the table.
        self._curves: tuple[CurveKey, ...] = ()

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        self._curves = ()
        if not (rows := [*run.ranks, *gpu_rows(run)]):
            return "The ranks appear once the whole log has been read."
        self._columns = rank_columns(run, rows)
        column = next((each for each in self._columns if each is self._sort.column), self._columns[0])
        sort = Sort(column, self._sort.reverse)
        as_grid = len(rows) > MAX_TABLE_RANKS if self._as_grid is None else self._as_grid
        shown = self._cursor.show(rows if as_grid else sort.order(rows), height - 2)
        if as_grid:
            return self._render_grid(run, column, width, height)
        self._grid, top = None, self._cursor.top
        lines = self._cursor.highlight(rank_table(run, shown, width, sort), width, header_lines=1)
        if len(shown) < len(rows):
            lines.append([(f"  rows {top + 1:,} to {top + len(shown):,} of {len(rows):,}", DIM)])
        elif run.ranks and height - len(lines) > MIN_ROWS:
            curves = RankCurves(run.ranks, self._cursor.row.rank)
            self._curves = (*curves.keys, *self.state.chart_view.curves)
            lines += curves.render(self.state.chart_view, run, width, height - len(lines))
        return lines

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        if self._grid:
            return [("enter", "open"), ("g", "table"), ("o", "shade"), *playback]
        return [("enter", "open"), ("g", "grid"), ("o", "sort"), ("O", "reverse"), *playback]

    def request(self) -> ViewRequest:
        return ViewRequest(curves=self._curves)

    def handle_key(self, key: str) -> bool:
        if key == "g":
            self._as_grid, self._cursor.index = self._grid is None, 0
        elif key == "enter":
            if self._cursor.rows and self._cursor.row.rank >= 0:
                self.state.view, self.state.rank = "rank", self._cursor.row.rank
        elif self._grid and key in ("left", "right", "up", "down"):
            stride = self._grid.stride
            self._cursor.move({"left": -1, "right": 1, "up": -stride, "down": stride}[key])
        else:
            choices = [each for each in self._columns if not self._grid or each is RANK or shades(each)]
            handled = self._sort.handle_key(key, choices) or self._cursor.handle_key(key)
            return handled or (bool(self._curves) and self.state.chart_view.handle_key(key))
        return True

    def handle_click(self, x: int, y: int) -> None:
        grid = self._grid
        index = grid.index_at(x - 1, self._grid_line.top + y - 1) if grid else self._cursor.top + y - 1
        if self._cursor.handle_click(index):
            self.handle_key("enter")

    def _render_grid(self, run: Snapshot, column: Column[RankView], width: int, height: int) -> list[Line]:
        inner = max(height - 4, 1)
        self._grid = grid = rank_grid(run, self._cursor, column, width - 2, inner)
        self._grid_line.index = grid.cursor_line
        lines = self._grid_line.show(grid.lines, inner)
        title = [(column.title if shades(column) else "state", "bold"), (" by host   ", ""), *grid.legend]
        note = "↑↓ scroll to more hosts" if len(lines) < len(grid.lines) else ""
        return [*box(title, lines, width, inner + 2, note), *rank_table(run, [self._cursor.row], width)]
