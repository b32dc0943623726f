"""The overview of overlaid runs: their charts, and a legend whose cursor highlights one."""

from collections.abc import Callable
from dataclasses import replace

from dmon import words
from dmon.leaderboard import Standing
from dmon.live import ViewRequest
from dmon.snapshot import EMPTY_CURVE, Curve, Snapshot, names
from tui.charts.overlay import OverlaidRun, Overlay
from tui.charts.panels import Panel, PanelGroup
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, box, horizontal, key_hints, with_bottom
from tui.draw.table import table
from tui.text import leaderboard, numbers, summary
from tui.text.columns import Column, with_values
from tui.text.leaderboard import RunColumn
from tui.text.styles import SEVERITY_SYMBOLS
from tui.views.view import FooterKeys, ScreenState, View

# The legend lies below the charts while it needs no more than this share of the rows, and else beside them.
BELOW_SHARE, BESIDE_SHARE = 0.36, 0.46
# Its borders and its header.
LEGEND_FRAME_ROWS = 3
MIN_CHART_ROWS, MIN_CHART_COLUMNS = 7, 36
MAX_TITLE_CHARS = 10
# What the state, the step and the score take in a legend that has room for them.
DETAIL_COLUMNS = 36
KEYS: FooterKeys = [("↑↓", "highlight"), ("enter", "open"), ("r", "runs")]


class OverlayView(View):
    """Takes the overview's place while runs are overlaid."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._cursor: Cursor[OverlaidRun] = Cursor()
        # Where the legend's box begins, and the width of the first chart.
        self._legend_at, self._chart_width = (0, 0), 1

    def render(self, run: Snapshot, width: int, height: int) -> list[Line]:
        overlay = Overlay(self.state.update, self.state.highlighted)
        metrics = _metrics(overlay)
        panels = [Panel(overlay.traces(title, curve_of)) for title, curve_of in metrics.items()]
        panels += _rate_panels(overlay)
        needed = len(overlay.runs) + LEGEND_FRAME_ROWS
        if needed <= height * BELOW_SHARE or width < 2 * MIN_CHART_COLUMNS:
            rows = min(needed, max(height // 2, LEGEND_FRAME_ROWS + 1))
            self._legend_at = 0, height - rows
            charts = self._charts(overlay, panels, width, height - rows) if height - rows > 1 else []
            return [*charts, *self._legend(overlay, metrics, width, rows)]
        least = max(len(each.standing.label) for each in overlay.runs) + 2 * MAX_TITLE_CHARS
        room = min(
            max(min(round(width * BESIDE_SHARE), least + DETAIL_COLUMNS), least),
            width - MIN_CHART_COLUMNS + 4,
        )
        legend = self._legend(overlay, metrics, room, height)
        self._legend_at = width - room, 0
        return horizontal(self._charts(overlay, panels, self._legend_at[0], height), legend)

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        return [*playback, ("s", "smooth"), ("l", "log"), ("x", "axis"), ("+-", "zoom"), ("←→", "cursor")]

    def request(self) -> ViewRequest:
        return ViewRequest(curves=self.state.chart_view.curves)

    def handle_key(self, key: str) -> bool:
        if key == "enter" and self._cursor.rows:
            self.state.monitor.overlay([self._cursor.row.run.path])
            self.state.chart_view.reset()
        elif self._cursor.rows and self._cursor.handle_key(key):
            self.state.highlighted = self._cursor.row.run.path
        else:
            return self.state.chart_view.handle_key(key)
        return True

    def handle_click(self, x: int, y: int) -> None:
        left, top = self._legend_at
        if x >= left and y >= top and self._cursor.rows:
            self._cursor.handle_click(self._cursor.top + y - top - 2)
            self.state.highlighted = self._cursor.row.run.path
        elif x < self._chart_width:
            self.state.chart_view.handle_click(x, self._chart_width)

    def handle_scroll(self, down: bool) -> None:
        self.handle_key("-" if down else "+")

    def _charts(self, overlay: Overlay, panels: list[Panel], width: int, height: int) -> list[Line]:
        """One above the other where there are rows for that, since curves need width to draw apart."""
        down = max(min(height // MIN_CHART_ROWS, 2), 1)
        if down == 1:
            rows = [panels[: max(width // MIN_CHART_COLUMNS, 1)]]
        else:
            rows = [panels[:1], panels[1 : 1 + max(width // MIN_CHART_COLUMNS, 1)]][: len(panels)]
        self._chart_width = width // len(rows[0])
        group = PanelGroup(self.state.chart_view, overlay.highlighted.run, panels)
        return group.render_grid(rows, width, height)

    def _legend(
        self, overlay: Overlay, metrics: dict[str, Callable[[Snapshot], Curve]], width: int, height: int
    ) -> list[Line]:
        by_label = {each.standing.label: each for each in overlay.runs}
        rows = [by_label[each.label] for each in overlay.board.standings]
        self._cursor.index = next(at for at, each in enumerate(rows) if each.is_highlighted)
        shown = self._cursor.show(rows, height - LEGEND_FRAME_ROWS)
        view = self.state.chart_view

        def current(title: str, curve_of: Callable[[Snapshot], Curve], drop: int) -> RunColumn:
            def value(row: Standing) -> float | None:
                curve = curve_of(run := by_label[row.label].run)
                return view.value(view.x_of(run, curve.step), curve.mean)

            return Column(summary.short_name(title, MAX_TITLE_CHARS), value, numbers.number, drop=drop)

        ranking = [replace(each, drop=4) for each in leaderboard.score_columns(overlay.board)[:1]]
        columns = [
            leaderboard.LABEL,
            *(current(*each, drop=at) for at, each in enumerate(metrics.items())),
            _WARNING,
            replace(leaderboard.STATE, drop=3, may_crop=False),
            replace(leaderboard.STEP, drop=5),
            *ranking,
        ]
        columns = with_values(columns, overlay.board.given)
        lines = table(
            columns, [each.standing for each in shown], [each.symbol for each in shown], width - 2, None
        )
        lines = self._cursor.highlight(lines, width - 2, header_lines=1)
        count = words.counted(len(rows), "run")
        title = f"{len(shown)} of {count}" if len(shown) < len(rows) else count
        boxed = box(title, lines, width, height, f"by {overlay.board.ranked_by}")
        return with_bottom(boxed, key_hints(KEYS, width - 2))


def _warning(row: Standing) -> str | None:
    if not row.remark:
        return None
    return SEVERITY_SYMBOLS["error" if row.result.fault else "warning"][0]


# It stays where the state has no room.
_WARNING: RunColumn = Column(
    "", _warning, str, text=lambda row: _warning(row) or "", style=dict(SEVERITY_SYMBOLS.values()).get
)


def _metrics(overlay: Overlay) -> dict[str, Callable[[Snapshot], Curve]]:
    """By their titles: the headline, the loss and the evaluation, the one that ranks the runs first."""
    runs = [each.run for each in overlay.runs]
    ranked = overlay.board.metric.name if overlay.board.metric else None
    owns = [own for run in runs if (own := run.own_headline) and len(own.curve)]
    headline = next((own for own in owns if own.name == ranked), owns[0] if owns else None)
    metrics: dict[str, Callable[[Snapshot], Curve]] = {}
    is_evaluation = headline and any(run.eval_loss is headline.curve for run in runs)
    if headline:

        def curve_of(run: Snapshot) -> Curve:
            own = run.headline
            return own.curve if own and (own.chosen or own.name == headline.name) else EMPTY_CURVE

        metrics[summary.short_name(headline.name)] = curve_of
    metrics[names.LOSS] = lambda run: run.loss
    if not is_evaluation:
        metrics["eval"] = lambda run: run.eval_loss
    # A narrow legend has only the first, and by its training loss an overfitted run would look best.
    if ranked == names.EVAL_LOSS and "eval" in metrics:
        metrics = {"eval": metrics["eval"], **metrics}
    elif ranked and ranked != names.LOSS and not (headline and headline.name == ranked):
        metrics = {summary.short_name(ranked): lambda run: run.ranked_curve(ranked), **metrics}
    logged = {title: curve for title, curve in metrics.items() if any(map(len, map(curve, runs)))}
    return logged or {names.LOSS: metrics[names.LOSS]}


def _rate_panels(overlay: Overlay) -> list[Panel]:
    """In the unit of the first run that has a rate."""
    rates = (each.run.throughput for each in overlay.runs)
    if not (unit := next((rate.unit for rate in rates if rate and len(rate.curve)), None)):
        return []

    def curve_of(run: Snapshot) -> Curve | None:
        return run.throughput.curve if run.throughput and run.throughput.unit == unit else None

    return [Panel(overlay.traces(unit, curve_of), numbers.short, from_zero=True)]
