"""The list of runs, which `r` opens."""

from dmon import words
from dmon.live import ViewRequest
from dmon.snapshot import Snapshot
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, box
from tui.draw.table import Sort, table
from tui.text.columns import Column, with_values
from tui.text.tables import RUN_COLUMNS, RunRow, run_row, without_shared_arguments
from tui.views.view import FooterKeys, ScreenState, View


class RunPicker(View):
    """A row for each run under the paths. The user opens one, or overlays several."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._cursor: Cursor[RunRow] = Cursor()
        # With no column to sort by, the most recently active run comes first.
        self._sort: Sort[RunRow] = Sort()
        self._columns: list[Column[RunRow]] = []

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        update = self.state.update
        if not (rows := without_shared_arguments(list(map(run_row, update.listing)))):
            return "Reading the runs ..."
        self._columns = with_values(RUN_COLUMNS, rows)
        shown = self._cursor.show(self._sort.order(rows), height - 3)
        by_path = {each.path: ("+", "bold magenta") for each in update.overlay}
        by_path[run.path] = ("▸", "bold cyan")
        symbols = [by_path.get(row.path, (" ", "")) for row in shown]
        lines = table(self._columns, shown, symbols, width - 2, self._sort)
        lines = self._cursor.highlight(lines, width - 2, header_lines=1)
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
