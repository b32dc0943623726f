"""Tab 3, the metrics."""

from collections.abc import Sequence

from dmon import words
from dmon.live import ViewRequest
from dmon.snapshot import EMPTY_CURVE, MetricChoice, Snapshot
from tui.charts.overlay import Overlay
from tui.charts.panels import Panel, PanelGroup, Trace, bytes_panel
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, box, horizontal, justify, key_hints, with_bottom
from tui.text import numbers, summary
from tui.views.view import FooterKeys, Prompt, ScreenState, View

# The size that a chart should have. The view draws as many metrics as fit, and two even on a small screen.
CHART_COLUMNS, CHART_ROWS, MIN_CHART_ROWS = 56, 12, 6
MIN_LIST_WIDTH, MAX_LIST_WIDTH, LIST_SHARE = 24, 44, 0.4
# The borders, the headline's mark, the widest value, and the spaces around it.
BESIDE_NAME = 14
HEADLINE_KEY = "m"
_GOAL_MARKS = {"max": "↑", "min": "↓", None: "·"}


class MetricsTab(View):
    """Every scalar in the log, with a filter. Several ranks are drawn as their mean inside a band."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._cursor: Cursor[str] = Cursor()
        self._filter = ""
        self._listed: Sequence[str] = []
        self._charted: list[str] = []
        self._list_width, self._chart_width = 0, 1
        # What the key last chose, which the snapshot shows only a moment later.
        self._choice: MetricChoice | None = None

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        runs = (run, *self.state.update.overlay)
        known = dict.fromkeys(name for each in runs for name in each.metric_names)
        names = [name for name in known if all(word in name.lower() for word in self._filter.lower().split())]
        self._listed = self._cursor.show(names, height - 2)
        if not names:
            self._charted = []
            no_match = f"No metric matches '{self._filter}'. Press / to change the filter."
            return no_match if known else "No readings yet."
        wanted = max(max(map(len, names)) + BESIDE_NAME, MIN_LIST_WIDTH)
        self._list_width = min(wanted, MAX_LIST_WIDTH, round(width * LIST_SHARE))
        room = width - self._list_width
        across = max(room // CHART_COLUMNS, 1)
        down = max(height // CHART_ROWS, min(height // MIN_CHART_ROWS, 2), 1)
        first = self._cursor.index // (across * down) * across * down
        self._charted = names[first : first + across * down]
        lines = self._cursor.highlight([self._row(run, name) for name in self._listed], self._list_width - 2)
        title = f"/{self._filter}" if self._filter else words.counted(len(names), "metric")
        listing = box(title, lines, self._list_width, height)
        listing = with_bottom(listing, key_hints([(HEADLINE_KEY, "sets the headline")], self._list_width - 2))
        return horizontal(listing, self._charts(run, across, room, height))

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        return [("↑↓", "metric"), ("/", "filter"), ("s", "smooth"), ("l", "log"), ("+-", "zoom"), *playback]

    def request(self) -> ViewRequest:
        names = dict.fromkeys([*self._charted, *self._listed])
        return ViewRequest(curves=(*((name, None) for name in names), *self.state.chart_view.curves))

    def handle_key(self, key: str) -> bool:
        if key == "/":
            self.state.prompt = Prompt("filter", self._set_filter)
        elif key == "escape" and self._filter:
            self._filter = ""
        elif key == HEADLINE_KEY and self._cursor.rows:
            self._choice = MetricChoice.after(self._choice, self._cursor.row)
            self.state.monitor.choose_metric(self._choice)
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

    def _row(self, run: Snapshot, name: str) -> Line:
        mark = _GOAL_MARKS[run.headline.goal] if run.headline and run.headline.name == name else " "
        last = run.curves.get((name, None), EMPTY_CURVE).last
        value = f" {numbers.size(last) if name.endswith('_bytes') else numbers.number(last)}"
        shown = summary.short_name(name, max(self._list_width - len(value) - 3, 2))
        style = "bold" if name in self._charted else ""
        return justify([(mark, "yellow"), (shown, style)], [(value, "")], self._list_width - 2)

    def _charts(self, run: Snapshot, across: int, width: int, height: int) -> list[Line]:
        panels = [self._panel(run, name) for name in self._charted]
        rows = [panels[at : at + across] for at in range(0, len(panels), across)]
        self._chart_width = max(width // len(rows[0]), 1)
        return PanelGroup(self.state.chart_view, run, panels).render_grid(rows, width, height)

    def _panel(self, run: Snapshot, name: str) -> Panel:
        traces = [Trace(name, run, run.curves.get((name, None), EMPTY_CURVE), "cyan", band=True)]
        if self.state.update.overlay:
            overlay = Overlay(self.state.update, self.state.highlighted)
            traces = overlay.traces(name, lambda each: each.curves.get((name, None)))
        return bytes_panel(traces) if name.endswith("_bytes") else Panel(traces)
