"""One rank: its curves beside the job's, its stack, and the end of its output."""

from dmon.live import ViewRequest
from dmon.snapshot import EMPTY_CURVE, RANK_READINGS, Snapshot
from tui import figures
from tui.draw.lines import FAINT, Line, beside, box, centred, shares
from tui.text import frame_within, plain_lines
from tui.views import panels
from tui.views.pager import Choice, Pager
from tui.views.panels import Charts, Panel, Trace
from tui.views.rank_table import rank_table
from tui.views.view import Stage, View

MIN_CHART_WIDTH = 36


class RankDetail(View):
    name = "rank"

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.rank = 0
        self._pager = Pager(stage.redraw)

    def draw(self, run: Snapshot, width: int, height: int) -> list[Line]:
        rank = next((each for each in run.ranks if each.rank == self.rank), None)
        if rank is None:
            return centred(f"Rank {self.rank} is not part of this run now. Press escape.", width, height)
        about = (
            rank.pid and f"pid {rank.pid}",
            rank.phase and f"phase {rank.phase}",
            rank.gpu and rank.gpu.name,
        )
        head = [
            *rank_table(run, [rank], width),
            [("  " + "  ".join(each for each in about if isinstance(each, str)), FAINT)],
        ]
        chart_rows, text_rows = shares(max(height - len(head), 0), 2)
        stack = plain_lines(rank.stack)[-max(text_rows - 2, 1) :] if rank.stack else []
        widths = shares(width, 2) if stack else [width]
        boxes = [self._output(widths[0], text_rows)]
        if stack:
            fitted = [frame_within(line, widths[1] - 2) for line in stack]
            boxes.insert(0, box([("stack", "bold")], [[(line, "")] for line in fitted], widths[1], text_rows))
        return [*head, *self._charts(run, width, chart_rows), *beside(*boxes)]

    def hints(self) -> list[tuple[str, str]]:
        return [("esc", "back"), ("↑↓", "rank"), ("s", "smooth"), ("l", "log")]

    def wishes(self) -> ViewRequest:
        curves = tuple((name, self.rank) for name in RANK_READINGS.values())
        return ViewRequest(curves=curves + panels.axis_wishes(self.stage.lens), output=True)

    def press(self, key: str) -> bool:
        run = self.stage.update.run
        numbers = [rank.rank for rank in run.ranks] if run else []
        if key in ("up", "down") and self.rank in numbers:
            self.rank = numbers[(numbers.index(self.rank) + (1 if key == "down" else -1)) % len(numbers)]
        elif key in ("escape", "enter"):
            self.stage.show("ranks")
        else:
            return self.stage.lens.press(key)
        return True

    def _charts(self, run: Snapshot, width: int, height: int) -> list[Line]:
        def own(label: str, style: str) -> list[Trace]:
            found = run.curves.get((RANK_READINGS[label], self.rank), EMPTY_CURVE)
            return [Trace(label, run, found, style)] if len(found) else []

        job = [Trace("all ranks", run, run.loss, FAINT)] if len(run.ranks) > 1 and own("loss", "") else []
        found = [
            Panel(own("loss", "cyan") + job),
            Panel(
                own("step", "green") + own("data", "yellow") + own("wait", "magenta"),
                _seconds,
                from_zero=True,
            ),
            panels.sizes(own("VRAM", "blue") or own("RAM", "blue")),
        ]
        found = [panel for panel in found if panel.traces][: max(width // MIN_CHART_WIDTH, 1)]
        if not found:
            return box(
                [("curves", "bold")],
                centred("This rank has logged no readings.", width - 2, height - 2),
                width,
                height,
            )
        charts = Charts(self.stage.lens, run, found)
        sizes = shares(width, len(found))
        return beside(
            *(charts.draw(p, size, height, p is found[0]) for p, size in zip(found, sizes, strict=True))
        )

    def _output(self, width: int, height: int) -> list[Line]:
        files = self.stage.update.outputs
        own = [Choice("", (file,)) for file in files if file.rank == self.rank]
        choices = own or [Choice("", (file,), self.rank) for file in files if file.rank is None]
        page = self._pager.page(choices[0], height - 2) if choices else None
        lines: list[Line] = [[(line.text, "")] for line in page.lines] if page else []
        return box(
            [("output", "bold")],
            lines or centred("No output from this rank.", width - 2, height - 2),
            width,
            height,
        )


def _seconds(value: float | None) -> str:
    """Brief, since three of them share half a line."""
    if value is None:
        return figures.UNKNOWN
    return f"{value * 1000:.{int(value < 0.01)}f} ms" if value < 1 else f"{figures.short(value)} s"
