"""The list of runs, which `r` opens."""

from dmon import words
from dmon.live import ViewRequest
from dmon.snapshot import Snapshot
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, box
from tui.draw.table import Sort, table
from tui.text.columns import Column, with_values
from tui.text.tables import RunRow, run_columns, run_row
from tui.views.view import FooterKeys, ScreenState, View


class RunPicker(View):
    """A row for each run under the paths. The user opens one, or overlays several."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._cursor: Cursor[RunRow] = Cursor()
        # With no column to sort by, the most recently active run comes first.
        self._sort = Sort()
        self._columns: dict[str | None, Column[RunRow]] = {}

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        update = self.state.update
        if not (rows := list(map(run_row, update.listing))):
            return "Reading the runs ..."
        columns = with_values(run_columns(rows), rows)
        self._columns = {column.title: column for column in columns}
        if column := self._columns.get(self._sort.title):
            rows = column.sort(rows, self._sort.reverse)
        shown = self._cursor.show(rows, height - 3)
        symbols = {each.path: ("+", "bold magenta") for each in update.overlay} | {
            run.path: ("▸", "bold cyan")
        }
        at = self._cursor.index - self._cursor.top
        lines = table(columns, shown, width - 2, lambda row: symbols.get(row.path, (" ", "")), at, self._sort)
        note = f"reading {update.unlisted:,} more" if update.unlisted else "▸ shown  + overlaid"
        return box(words.counted(len(rows), "run"), lines, width, height, note)

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        return [("enter", "open"), ("space", "overlay"), ("o", "sort"), ("O", "reverse"), ("esc", "back")]

    def request(self) -> ViewRequest:
        return ViewRequest(listing=True)

    def handle_key(self, key: str) -> bool:
        if key == "enter" and self._cursor.rows:
            self.state.monitor.select(self._cursor.row.path)
            self.state.chart_view.reset()
            self.state.view = "overview"
        elif key == "space" and self._cursor.rows:
            self.state.monitor.toggle_overlay(self._cursor.row.path)
        elif key in ("escape", "r"):
            self.state.view = "overview"
        else:
            return self._sort.handle_key(key, [None, *self._columns]) or self._cursor.handle_key(key)
        return True

    def handle_click(self, x: int, y: int) -> None:
        if self._cursor.handle_click(self._cursor.top + y - 2):
            self.handle_key("enter")
