"""Tab 3, the metrics."""

from dmon import words
from dmon.live import ViewRequest
from dmon.snapshot import EMPTY_CURVE, Snapshot
from tui.charts.panels import Panel, PanelGroup, Trace, bytes_panel, overlaid
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, box, horizontal
from tui.views.view import FooterKeys, Prompt, ScreenState, View

# The least size of a chart. The view draws as many metrics as fit.
CHART_COLUMNS, CHART_ROWS = 60, 14
MIN_LIST_WIDTH, MAX_LIST_WIDTH = 16, 34


class MetricsTab(View):
    """Every scalar in the log, with a filter. Several ranks are drawn as their mean inside a band."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._cursor: Cursor[str] = Cursor()
        self._filter = ""
        self._charted: list[str] = []
        self._list_width, self._chart_width = 0, 1

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        runs = (run, *self.state.update.overlay)
        known = dict.fromkeys(name for each in runs for name in each.metric_names)
        names = [name for name in known if all(word in name.lower() for word in self._filter.lower().split())]
        shown = self._cursor.show(names, height - 2)
        if not names:
            self._charted = []
            no_match = f"No metric matches '{self._filter}'. Press / to change the filter."
            return no_match if known else "No readings yet."
        longest = max(map(len, names))
        self._list_width = min(max(longest + 4, MIN_LIST_WIDTH), MAX_LIST_WIDTH, width // 3)
        room = width - self._list_width
        across, down = max(room // CHART_COLUMNS, 1), max(height // CHART_ROWS, 1)
        first = self._cursor.index // (across * down) * across * down
        self._charted = names[first : first + across * down]
        lines = [[(f" {name}", "bold" if name in self._charted else "")] for name in shown]
        title = f"/{self._filter}" if self._filter else words.counted(len(names), "metric")
        listing = box(title, self._cursor.highlight(lines, self._list_width - 2), self._list_width, height)
        return horizontal(listing, self._charts(run, across, room, height))

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        return [("↑↓", "metric"), ("/", "filter"), ("s", "smooth"), ("l", "log"), ("+-", "zoom"), *playback]

    def request(self) -> ViewRequest:
        return ViewRequest(curves=(*((name, None) for name in self._charted), *self.state.chart_view.curves))

    def handle_key(self, key: str) -> bool:
        if key == "/":
            self.state.prompt = Prompt("filter", self._set_filter)
        elif key == "escape" and self._filter:
            self._filter = ""
        else:
            return self._cursor.handle_key(key) or self.state.chart_view.handle_key(key)
        return True

    def handle_click(self, x: int, y: int) -> None:
        if x < self._list_width:
            self._cursor.move(self._cursor.top + y - 1 - self._cursor.index)
        else:
            self.state.chart_view.handle_click((x - self._list_width) % self._chart_width, self._chart_width)

    def _set_filter(self, text: str, submitted: bool) -> None:
        self._filter, self._cursor.index = text, 0

    def _charts(self, run: Snapshot, across: int, width: int, height: int) -> list[Line]:
        panels = [self._panel(run, name) for name in self._charted]
        rows = [panels[at : at + across] for at in range(0, len(panels), across)]
        self._chart_width = max(width // len(rows[0]), 1)
        return PanelGroup(self.state.chart_view, run, panels).render_grid(rows, width, height)

    def _panel(self, run: Snapshot, name: str) -> Panel:
        traces = [Trace(name, run, run.curves.get((name, None), EMPTY_CURVE), "cyan", band=True)]
        if others := self.state.update.overlay:
            traces = overlaid(name, [run, *others], lambda each: each.curves.get((name, None)))
        return bytes_panel(traces) if name.endswith("_bytes") else Panel(traces)
