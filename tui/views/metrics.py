"""Every scalar in the log, with a filter. Several ranks draw as their mean inside a band."""

from dmon.live import ViewRequest
from dmon.snapshot import EMPTY_CURVE, Snapshot
from tui.draw.lines import CURSOR, Line, beside, box, centred, fit, shares, styled
from tui.draw.table import Cursor
from tui.views import panels
from tui.views.panels import Charts, Panel, Trace
from tui.views.view import Stage, View

# The room that each chart gets at least, before the next metric gets one too.
CHART_COLUMNS, CHART_ROWS = 60, 14
LIST_WIDTHS = (16, 34)


class Metrics(View):
    name = "metrics"

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._cursor, self._filter = Cursor(), ""
        self._names: list[str] = []
        self._drawn: list[str] = []
        self._list_width, self._chart_width = 0, 1

    def draw(self, run: Snapshot, width: int, height: int) -> list[Line]:
        known = dict.fromkeys(
            name for each in (run, *self.stage.update.overlay) for name in each.metric_names
        )
        self._names = [
            name for name in known if all(word in name.lower() for word in self._filter.lower().split())
        ]
        if not self._names:
            self._drawn = []
            why = (
                f"No metric matches '{self._filter}'. Press / to change the filter."
                if known
                else "No readings yet."
            )
            return centred(why, width, height)
        self._list_width = min(
            max(max(map(len, self._names)) + 4, LIST_WIDTHS[0]), LIST_WIDTHS[1], width // 3
        )
        room = width - self._list_width
        across, down = max(room // CHART_COLUMNS, 1), max(height // CHART_ROWS, 1)
        visible = self._cursor.visible(len(self._names), height - 2)
        first = self._cursor.row // (across * down) * across * down
        self._drawn = self._names[first : first + across * down]
        return beside(self._list(visible, height), self._charts(run, across, room, height))

    def hints(self) -> list[tuple[str, str]]:
        return [("↑↓", "metric"), ("/", "filter"), ("s", "smooth"), ("l", "log"), ("+-", "zoom")]

    def wishes(self) -> ViewRequest:
        return ViewRequest(
            curves=(*((name, None) for name in self._drawn), *panels.axis_wishes(self.stage.lens))
        )

    def press(self, key: str) -> bool:
        if key == "/":
            self.stage.ask("filter", self._set_filter)
        elif key == "escape" and self._filter:
            self._filter = ""
        else:
            return self._cursor.press(key, len(self._names)) or self.stage.lens.press(key)
        return True

    def click(self, x: int, y: int) -> None:
        if x < self._list_width:
            self._cursor.row = max(self._cursor.top + y - 1, 0)
        else:
            panels.point_cursor(
                self.stage.lens, (x - self._list_width) % self._chart_width, self._chart_width
            )

    def _set_filter(self, text: str, entered: bool) -> None:
        self._filter, self._cursor.row = text, 0

    def _list(self, visible: range, height: int) -> list[Line]:
        lines = []
        for row in visible:
            line = fit(
                [(f" {self._names[row]}", "bold" if self._names[row] in self._drawn else "")],
                self._list_width - 2,
            )
            lines.append(styled(line, CURSOR) if row == self._cursor.row else line)
        title = (
            f"/{self._filter}"
            if self._filter
            else f"{len(self._names):,} metric{'s' * (len(self._names) > 1)}"
        )
        return box([(title, "bold")], lines, self._list_width, height)

    def _charts(self, run: Snapshot, across: int, width: int, height: int) -> list[Line]:
        found = [self._panel(run, name) for name in self._drawn]
        charts = Charts(self.stage.lens, run, found)
        rows = [found[at : at + across] for at in range(0, len(found), across)]
        self._chart_width = max(width // len(rows[0]), 1)
        lines: list[Line] = []
        for row, size in zip(rows, shares(height, len(rows)), strict=True):
            sizes = zip(row, shares(width, len(row)), strict=True)
            lines += beside(*(charts.draw(panel, each, size, panel is found[0]) for panel, each in sizes))
        return lines

    def _panel(self, run: Snapshot, name: str) -> Panel:
        traces = [Trace(name, run, run.curves.get((name, None), EMPTY_CURVE), "cyan", band=True)]
        if others := self.stage.update.overlay:
            traces = panels.overlaid(name, [run, *others], lambda each: each.curves.get((name, None)))
        if name.endswith("_bytes"):
            return panels.sizes(traces)
        return Panel(traces)
