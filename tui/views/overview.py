"""Tab 1, the overview."""

from dmon import words
from dmon.live import ViewRequest
from dmon.snapshot import Snapshot
from tui.charts.panels import Panel, PanelGroup, Trace, is_flat, memory_panel
from tui.draw.lines import Line, block, box, horizontal, justify
from tui.text import memory, numbers, summary
from tui.text.styles import DIM, EVENT_SYMBOLS
from tui.text.tables import gpu_rows, notable_rows
from tui.text.tracebacks import evidence_lines, shorten_frame
from tui.views import gpu_panel
from tui.views.gpu_panel import GpuPanel
from tui.views.memory_split import split_box
from tui.views.rank_table import rank_table
from tui.views.view import FooterKeys, View

# A chart needs this many rows, and the side charts this many columns of screen, to be worth drawing.
MIN_CHART_ROWS, MIN_WIDTH_FOR_SIDE = 5, 70
GOOD_CHART_ROWS = 6
MAIN_SHARE = 0.58
# Evidence of a single line may take this many rows.
ONE_LINE_ROWS = 2
# A header, one rank, and the line that counts the rest.
MIN_TABLE_ROWS = 3
# Below this, a note's line would cost the chart or the table its place.
MIN_HEIGHT_FOR_NOTE = MIN_CHART_ROWS + MIN_TABLE_ROWS


class OverviewTab(View):
    """The main charts, the evidence of a failure, and each rank with its GPU."""

    _main_width = 1
    # Kept for as long as its ranks, so that a key does not go through thousands of GPUs again.
    _gpus: GpuPanel | None = None

    def render(self, run: Snapshot, width: int, height: int) -> list[Line]:
        hint = _latest_note(run, width) if height >= MIN_HEIGHT_FOR_NOTE else []
        return [*hint, *self._readings(run, width, height - len(hint))]

    def _readings(self, run: Snapshot, width: int, height: int) -> list[Line]:
        panels = [panel for panel in _panels(run) if any(len(trace.curve) for trace in panel.traces)]
        if not self._gpus or self._gpus.ranks is not run.ranks or self._gpus.others != run.other_gpus:
            self._gpus = GpuPanel(run)
        table = _ranks_and_gpus(run, self._gpus, width, height) if height >= MIN_CHART_ROWS + 2 else []
        split = _memory_at_error(run, width, height - len(table))
        panels = panels if not split or height - len(table) - len(split) >= MIN_CHART_ROWS else []
        table = [*split, *table]
        evidence = _evidence(run, width, height - len(table) - (MIN_CHART_ROWS + 2 if panels else 0))
        room = height - len(table) - len(evidence)
        if panels:
            return [*self._charts(run, panels, width, room), *evidence, *table]
        if split:
            return [*evidence, *table]
        return [*(evidence or block("No readings yet. Press 4 for the job's output.", width, room)), *table]

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        charts = [("s", "smooth"), ("l", "log"), ("x", "axis"), ("+-", "zoom"), ("←→", "cursor")]
        return [*playback, ("r", "runs"), *charts]

    def request(self) -> ViewRequest:
        return ViewRequest(curves=self.state.chart_view.curves)

    def handle_key(self, key: str) -> bool:
        return self.state.chart_view.handle_key(key)

    def handle_click(self, x: int, y: int) -> None:
        if x < self._main_width:
            self.state.chart_view.handle_click(x, self._main_width)

    def handle_scroll(self, down: bool) -> None:
        self.handle_key("-" if down else "+")

    def _charts(self, run: Snapshot, panels: list[Panel], width: int, height: int) -> list[Line]:
        main, *side = panels
        if height < 2 * GOOD_CHART_ROWS and is_flat(run.memory):
            # The rows below give the VRAM, and the throughput makes better use of the room.
            side = [panel for panel in side if panel.traces[0].curve is not run.memory]
        side = side[: height // MIN_CHART_ROWS] if width >= MIN_WIDTH_FOR_SIDE else []
        self._main_width = round(width * MAIN_SHARE) if side else width
        group = PanelGroup(self.state.chart_view, run, panels)
        stacked = group.render_grid([[panel] for panel in side], width - self._main_width, height)
        return horizontal(group.render(main, self._main_width, height), stacked)


def _latest_note(run: Snapshot, width: int) -> list[Line]:
    if not (notes := run.notes):
        return []
    symbol, style = EVENT_SYMBOLS["note"]
    more: Line = [(f"  {words.counted(len(notes), 'note')}: press 5 ", DIM)]
    return [justify([(f" {symbol} ", style), (notes[-1].text, "")], more, width)]


def _panels(run: Snapshot) -> list[Panel]:
    losses = [Trace("loss", run, run.loss, "cyan"), Trace("eval", run, run.eval_loss, "magenta", points=True)]
    rate = run.throughput
    rates = [Trace(rate.unit, run, rate.curve, "green", latest=rate.latest)] if rate else []
    losses = [trace for trace in losses if len(trace.curve)]
    speed = Panel(rates, numbers.short, from_zero=True, note=summary.mfu(run))
    panels = [Panel(losses), speed, _memory_panel(run)]
    if (headline := run.own_headline) is None:
        return panels
    own = Trace(summary.short_name(headline.name), run, headline.curve, "yellow", band=True)
    panels[0] = Panel([trace for trace in losses if trace.curve is not headline.curve])
    return [Panel([own], suffix=f"  {summary.best(run)}".rstrip()), *panels]


def _memory_panel(run: Snapshot) -> Panel:
    """The title gives the fullest GPU, since that one runs out of memory first."""
    if not run.memory_is_vram and is_flat(run.memory):
        return Panel([])
    trace = Trace("VRAM" if run.memory_is_vram else "RAM", run, run.memory, "blue", band=True, highest=True)
    return memory_panel(run, [trace], run.memory_is_vram)


def _ranks_and_gpus(run: Snapshot, gpus: GpuPanel, width: int, height: int) -> list[Line]:
    """A row for each rank and GPU if they fit. Otherwise a panel of all GPUs, and the notable rows."""
    rows = [*run.ranks, *gpu_rows(run)]
    table_height = max(height // 3 + 1, 2)
    # GPUs may take half of the view, unless the evidence of a failure needs the room.
    room = max(height // 2, table_height) if gpus.gpus and not run.diagnosis else table_height
    if len(rows) < room:
        return rank_table(run, rows, width) if rows else []
    panel = []
    if len(gpus.gpus) > 1 and room >= gpu_panel.MIN_HEIGHT + MIN_TABLE_ROWS:
        panel = gpus.render(width, room - MIN_TABLE_ROWS)
        rows = list(run.ranks)
    table_height = min(table_height, room - len(panel))
    if len(rows) < table_height:
        return [*panel, *rank_table(run, rows, width)]
    extremes = [gpu for gpu in (gpus.fullest, gpus.least_busy) if gpu and (gpu.rank >= 0 or not panel)]
    shown = notable_rows(run, rows, max(table_height - 2, 1), extremes)
    more: Line = [(f"  and {words.counted(len(rows) - len(shown), 'more row')}: press 2", DIM)]
    return [*panel, *[*rank_table(run, shown, width), more][:table_height]]


def _memory_at_error(run: Snapshot, width: int, height: int) -> list[Line]:
    if not (found := run.diagnosis and run.diagnosis.memory):
        return []
    return split_box(found.split, memory.shown_rank(run, found.rank), width, height, "press 5 for more")


def _evidence(run: Snapshot, width: int, height: int) -> list[Line]:
    if not run.diagnosis or not run.diagnosis.evidence or height < 4:
        return []
    where, *text = evidence_lines(run.diagnosis.evidence[0], height - 2)
    if len(text) == 1:
        text = _fold_line(text[0].strip(), max(width - 4, 2))
    title = [("evidence ", "red"), (where.rsplit("/", 1)[-1], "bold")]
    lines = [[(shorten_frame(line[1:], width - 2), "")] for line in text]
    return box(title, lines, width, len(lines) + 2, "press 5 for more")


def _fold_line(line: str, width: int) -> list[str]:
    """A launcher gives its reason at the end of a long line, so the middle is left out."""
    if len(line) > width * ONE_LINE_ROWS:
        line = f"{line[: width * (ONE_LINE_ROWS - 1) - 1]}…{line[-width:]}"
    return [f"  {line[at : at + width]}" for at in range(0, len(line), width)]
