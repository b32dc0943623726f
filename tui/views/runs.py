"""The leaderboard of runs, which `r` opens."""

from pathlib import Path

from dmon import words
from dmon.leaderboard import Leaderboard, Result, Standing, rank
from dmon.live import ViewRequest
from dmon.snapshot import Snapshot
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, box, key_hints, with_bottom
from tui.draw.table import Sort, table
from tui.text import leaderboard
from tui.text.columns import with_values
from tui.text.leaderboard import RunColumn
from tui.text.styles import DIM
from tui.views.view import FooterKeys, ScreenState, View

# Each overlaid run has a letter for its mark.
MAX_OVERLAID = 52
KEYS: FooterKeys = [
    ("enter", "open"),
    ("a", "overlay all"),
    ("space", "overlay"),
    ("o", "sort"),
    ("esc", "back"),
]
# Below this, the rows need the room.
MIN_HEIGHT_FOR_DETAILS = 10


class RunPicker(View):
    """A row for each run under the paths, the best first. The user opens one, or overlays several."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._cursor: Cursor[Standing] = Cursor()
        self._sort: Sort[Standing] = Sort()
        self._columns: list[RunColumn] = []
        self._listing: tuple[Result, ...] = ()
        self._board = rank([])
        # The run that the cursor has been moved to, with which it stays when the places change.
        self._chosen: Path | None = None

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        update = self.state.update
        if not update.listing:
            return "Reading the runs ..."
        if update.listing is not self._listing:
            self._listing = update.listing
            # The listing's order changes with every write, and that of runs without a place must not.
            self._take(rank(sorted(update.listing, key=lambda each: each.run.name)))
        rows = self._sort.order(self._board.standings)
        self._cursor.index = next((at for at, row in enumerate(rows) if row.run.path == self._chosen), 0)
        below = self._details(rows[self._cursor.index]) if height >= MIN_HEIGHT_FOR_DETAILS else []
        page = height - 3 - len(below)
        shown = self._cursor.show(rows, page)
        by_path = {each.path: ("+", "bold magenta") for each in update.overlay}
        by_path[run.path] = ("▸", "bold cyan")
        symbols = [by_path.get(row.run.path, (" ", "")) for row in shown]
        lines = table(self._columns, shown, symbols, width - 2, self._sort)
        lines = self._cursor.highlight(lines, width - 2, header_lines=1)
        lines += [[]] * min(page - len(shown), 1) + below
        note = f"reading {update.unlisted:,} more" if update.unlisted else "▸ shown  + overlaid"
        title = words.counted(len(rows), "run")
        title += f", by {self._board.ranked_by}" if len(rows) > 1 and self._board.metric else ""
        return with_bottom(box(title, lines, width, height, note), key_hints(KEYS, width - 2))

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        """They are in the box's border, since a footer of 80 columns has no room for them."""
        return []

    def request(self) -> ViewRequest:
        return ViewRequest(listing=True)

    def handle_key(self, key: str) -> bool:
        monitor, rows = self.state.monitor, self._cursor.rows
        if key == "enter" and rows:
            # Runs that were marked one by one stay overlaid on the one that is opened.
            if len(self.state.update.overlay) + 1 >= min(len(rows), MAX_OVERLAID) > 2:
                monitor.overlay([self._cursor.row.run.path])
            monitor.select(self._cursor.row.run.path)
            self.state.highlighted = None
            self._show_charts()
        elif key == "a" and rows:
            monitor.overlay([row.run.path for row in rows[:MAX_OVERLAID]])
            self.state.highlighted = self._cursor.row.run.path
            self._show_charts()
        elif key == "space" and rows:
            monitor.toggle_overlay(self._cursor.row.run.path)
        elif key in ("escape", "r"):
            self.state.view = "overview"
        elif self._sort.handle_key(key, [None, *self._columns[1:]]):
            self._chosen = None
        elif rows and self._cursor.handle_key(key):
            self._chosen = self._cursor.row.run.path
        else:
            return False
        return True

    def handle_click(self, x: int, y: int) -> None:
        if self._cursor.handle_click(self._cursor.top + y - 2):
            self.handle_key("enter")
        elif self._cursor.rows:
            self._chosen = self._cursor.row.run.path

    def _show_charts(self) -> None:
        self.state.chart_view.reset()
        self.state.view = "overview"

    def _take(self, board: Leaderboard) -> None:
        columns = [
            *(leaderboard.PLACE, leaderboard.LABEL, leaderboard.STATE, leaderboard.STEP),
            *leaderboard.score_columns(board),
            *leaderboard.setting_columns(board),
            *(leaderboard.RATE, leaderboard.CAUSE, *leaderboard.name_column(board)),
        ]
        self._board, self._columns = board, with_values(columns, board.given)
        title = self._sort.column.title if self._sort.column else None
        self._sort.column = next((each for each in self._columns if each.title == title), None)

    def _details(self, row: Standing) -> list[Line]:
        """What the highlighted row may have no room for, and the notes on the ranking."""
        facts = [f"{name}={text}" for name, text in row.settings.items()]
        facts += [leaderboard.CAUSE.cell(row)] if row.run.diagnosis else []
        name: Line = [("  --run ", DIM), (row.run.name, ""), ("".join(f"  {each}" for each in facts), DIM)]
        return [name, *([(f"  {note}", "yellow")] for note in self._board.notes)]
