"""Loss, throughput and memory, and a row for each rank."""

from dmon import words
from dmon.live import ViewRequest
from dmon.snapshot import Snapshot
from tui import figures
from tui.draw.lines import FAINT, Line, beside, block, box, centred, shares
from tui.status_text import evidence_lines, standing_out_first
from tui.text import frame_within
from tui.views import panels
from tui.views.panels import Charts, Panel, Trace
from tui.views.rank_table import all_rows, rank_table
from tui.views.view import View

# A chart needs this many rows, and the side charts this many columns of screen, to be worth drawing.
MIN_CHART_ROWS, MIN_WIDTH_FOR_SIDE = 5, 70
MAIN_SHARE = 0.58
# Evidence of a single line may take this many rows.
ONE_LINE_ROWS = 2


class Overview(View):
    name = "overview"
    _main_width = 1

    def draw(self, run: Snapshot, width: int, height: int) -> list[Line]:
        found = self._panels(run)
        table = self._table(run, width, max(height // 3 + 1, 2)) if height >= MIN_CHART_ROWS + 2 else []
        room = height - len(table)
        evidence = _evidence(run, width, room - (MIN_CHART_ROWS + 2 if found else 0))
        room -= len(evidence)
        if found:
            return [*self._charts(run, found, width, room), *evidence, *table]
        if evidence:
            return [*evidence, *table]
        return [
            *block(centred("No readings yet. Press 4 for the job's output.", width, room), width, room),
            *table,
        ]

    def hints(self) -> list[tuple[str, str]]:
        return [("s", "smooth"), ("l", "log"), ("x", "axis"), ("+-", "zoom"), ("←→", "cursor")]

    def wishes(self) -> ViewRequest:
        return ViewRequest(curves=panels.axis_wishes(self.stage.lens))

    def press(self, key: str) -> bool:
        return self.stage.lens.press(key)

    def click(self, x: int, y: int) -> None:
        if x < self._main_width:
            panels.point_cursor(self.stage.lens, x, self._main_width)

    def scroll(self, down: bool) -> None:
        self.press("-" if down else "+")

    def _panels(self, run: Snapshot) -> list[Panel]:
        if others := self.stage.update.overlay:
            runs, unit = [run, *others], run.throughput.unit if run.throughput else "tokens/s"
            rates = panels.overlaid(
                unit,
                runs,
                lambda each: (
                    each.throughput.curve if each.throughput and each.throughput.unit == unit else None
                ),
            )
            evaluations = panels.overlaid("eval", runs, lambda each: each.eval_loss or None)
            found = [
                Panel(panels.overlaid("loss", runs, lambda each: each.loss)),
                Panel(rates, figures.short, from_zero=True),
                Panel(evaluations),
            ]
            return [panel for panel in found if any(len(trace.curve) for trace in panel.traces)]
        losses = [
            Trace("loss", run, run.loss, "cyan"),
            Trace("eval", run, run.eval_loss, "magenta", points=True),
        ]
        found = [Panel(shown)] if (shown := [trace for trace in losses if len(trace.curve)]) else []
        if rate := run.throughput:
            trace = Trace(rate.unit, run, rate.curve, "green", latest=rate.latest)
            found.append(Panel([trace], figures.short, from_zero=True))
        if len(run.memory):
            found.append(_memory(run))
        return found

    def _charts(self, run: Snapshot, found: list[Panel], width: int, height: int) -> list[Line]:
        main, *side = found
        side = side[: height // MIN_CHART_ROWS] if width >= MIN_WIDTH_FOR_SIDE else []
        self._main_width = round(width * MAIN_SHARE) if side else width
        charts = Charts(self.stage.lens, run, found)
        rows = shares(height, len(side)) if side else []
        stacked = [
            line
            for panel, size in zip(side, rows, strict=True)
            for line in charts.draw(panel, width - self._main_width, size)
        ]
        return beside(charts.draw(main, self._main_width, height, noted=True), stacked)

    def _table(self, run: Snapshot, width: int, most: int) -> list[Line]:
        rows = all_rows(run)
        if len(rows) < most or not run.ranks:
            return rank_table(run, rows, width) if rows else []
        shown = [*standing_out_first(run), *rows[len(run.ranks) :]][: max(most - 2, 1)]
        shown.sort(key=lambda rank: (rank.rank < 0, rank.rank))
        more: Line = [(f"  and {words.counted(len(rows) - len(shown), 'more row')}: press 2", FAINT)]
        return [*rank_table(run, shown, width), more][:most]


def _memory(run: Snapshot) -> Panel:
    """The fullest GPU in the title, since that is the one that ends the job."""
    total = min(filter(None, (rank.vram_total_bytes for rank in run.ranks)), default=None)
    trace = Trace(
        "VRAM" if run.memory_is_vram else "RAM",
        run,
        run.memory,
        "blue",
        band=True,
        highest=True,
    )
    suffix = (f" of {figures.size(total)}" if total else "") if run.memory_is_vram else " (no GPU)"
    return panels.sizes([trace], suffix, total if run.memory_is_vram else None)


def _evidence(run: Snapshot, width: int, most: int) -> list[Line]:
    if not run.diagnosis or not run.diagnosis.evidence or most < 4:
        return []
    where, *text = evidence_lines(run.diagnosis.evidence[0], most - 2)
    if len(text) == 1:
        text = _spread(text[0].strip(), max(width - 4, 2), min(most - 2, ONE_LINE_ROWS))
    title = [("evidence ", "red"), (where.rsplit("/", 1)[-1], "bold")]
    return box(
        title,
        [[(frame_within(line[1:], width - 2), "")] for line in text],
        width,
        len(text) + 2,
        "5 shows all",
    )


def _spread(line: str, width: int, most: int) -> list[str]:
    """A launcher gives its reason at the end of a long line, so the middle is what goes."""
    if len(line) > width * most:
        line = f"{line[: width * (most - 1) - 1]}…{line[-width:]}"
    return [f"  {line[at : at + width]}" for at in range(0, len(line), width)]
