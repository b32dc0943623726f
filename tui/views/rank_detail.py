"""The view of one rank, which opens from the ranks tab."""

from dmon.live import ViewRequest
from dmon.snapshot import Snapshot, names
from tui.charts.panels import Panel, PanelGroup, Trace, is_flat, memory_panel, seconds_panel
from tui.draw.lines import Line, box, horizontal, split_evenly
from tui.text.escapes import plain_lines
from tui.text.styles import DIM
from tui.text.tracebacks import shorten_frame
from tui.views.memory_split import split_box
from tui.views.pager import OutputChoice, Pager
from tui.views.rank_table import rank_table
from tui.views.view import FooterKeys, ScreenState, View

MIN_CHART_WIDTH = 36
# What the charts and the output need together.
MIN_ROWS_BELOW = 10
_READINGS = (names.LOSS, names.STEP_S, names.DATA_S, names.WAIT_S, names.VRAM_BYTES, names.RAM_BYTES)


class RankDetail(View):
    """One rank's curves beside the job's, its stack, and the end of its output."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._pager = Pager(state.redraw)

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        rank = next((each for each in run.ranks if each.rank == self.state.rank), None)
        if rank is None:
            return f"Rank {self.state.rank} is not part of this run now. Press escape."
        facts = {"pid ": rank.pid, "phase ": rank.phase, "": rank.gpu and rank.gpu.name}
        about = "".join(f"  {label}{value}" for label, value in facts.items() if value)
        head = [*rank_table(run, [rank], width), [(about, DIM)]]
        # The host runs ahead of its GPU, so its stack alone would point at the wrong line.
        ahead = rank.gpu_activity if rank.stack else None
        head += [[(f"  {ahead}", "yellow")]] if ahead else []
        # A stuck rank's stack needs the room more.
        if rank.memory:
            room = height - len(head) - MIN_ROWS_BELOW * (2 if rank.stack else 1)
            head += split_box(rank.memory, None, width, room)
        chart_rows, text_rows = split_evenly(max(height - len(head), 0), 2)
        stack_width, stack = 0, []
        if rank.stack:
            stack_width = width // 2
            frames = plain_lines(rank.stack)[-max(text_rows - 2, 1) :]
            lines = [[(shorten_frame(frame, stack_width - 2), "")] for frame in frames]
            stack = box("host's stack" if ahead else "stack", lines, stack_width, text_rows)
        output = self._output(rank.rank, text_rows - 2) or "No output from this rank."
        boxes = horizontal(stack, box("output", output, width - stack_width, text_rows))
        return [*head, *self._charts(run, width, chart_rows), *boxes]

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        return [("esc", "back"), ("↑↓", "rank"), ("s", "smooth"), ("l", "log"), *playback]

    def request(self) -> ViewRequest:
        curves = tuple((name, self.state.rank) for name in _READINGS)
        return ViewRequest(curves=curves + self.state.chart_view.curves, output=True)

    def handle_key(self, key: str) -> bool:
        state = self.state
        ranks = [rank.rank for rank in state.update.run.ranks] if state.update.run else []
        if key in ("up", "down") and state.rank in ranks:
            state.rank = ranks[(ranks.index(state.rank) + (1 if key == "down" else -1)) % len(ranks)]
        elif key in ("escape", "enter"):
            state.view = "ranks"
        else:
            return state.chart_view.handle_key(key)
        return True

    def _charts(self, run: Snapshot, width: int, height: int) -> list[Line]:
        def own(name: str, label: str, style: str) -> list[Trace]:
            curve = run.curves.get((name, self.state.rank))
            return [Trace(label, run, curve, style)] if curve else []

        loss = own(names.LOSS, "loss", "cyan")
        if loss and len(run.ranks) > 1:
            loss.append(Trace("all ranks", run, run.loss, DIM))
        times = own(names.STEP_S, "step", "green") + own(names.DATA_S, "data", "yellow")
        times += own(names.WAIT_S, "wait", "magenta")
        vram = own(names.VRAM_BYTES, "VRAM", "blue")
        memory = vram or [ram for ram in own(names.RAM_BYTES, "RAM", "blue") if not is_flat(ram.curve)]
        panels = [Panel(loss), seconds_panel(times), memory_panel(run, memory, bool(vram))]
        panels = [panel for panel in panels if panel.traces][: max(width // MIN_CHART_WIDTH, 1)]
        if not panels:
            return box("curves", "This rank has logged no readings.", width, height)
        return PanelGroup(self.state.chart_view, run, panels).render_grid([panels], width, height)

    def _output(self, rank: int, height: int) -> list[Line]:
        files = self.state.update.outputs
        own = [OutputChoice("", (file,)) for file in files if file.rank == rank]
        choices = own or [OutputChoice("", (file,), rank) for file in files if file.rank is None]
        page = self._pager.page(choices[0], height) if choices else None
        return [[(line.text, "")] for line in page.lines] if page else []
