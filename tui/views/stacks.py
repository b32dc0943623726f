"""The view of every rank's stack, which `S` opens."""

import time
from typing import TYPE_CHECKING

from dmon.errors import InputError
from dmon.snapshot import Snapshot
from tui.draw.lines import Line, box, wrapped
from tui.text import numbers
from tui.text.styles import DIM
from tui.views.view import FooterKeys, ScreenState, View

if TYPE_CHECKING:
    from dmon.stacks.shown import StackReport

KEY = "S"
_STYLES = {
    "headline": "bold",
    "finding": "yellow",
    "suspect": "bold red",
    "ranks": "bold cyan",
    "library": DIM,
}


class StacksView(View):
    """Each press of the key has the monitor take the stacks once, on a thread of their own."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        # The run that was last asked about, and what came of that, with its time.
        self._asked: object = None
        self._taken: tuple[StackReport | InputError, float] | None = None
        self._top, self._rows = 0, 1

    def open(self) -> None:
        self.state.view, run = "stacks", self.state.update.run
        if run is None or (self._asked == run.path and self._taken is None):
            return
        self._asked, self._taken, self._top = run.path, None, 0

        def keep(outcome: "StackReport | InputError") -> None:
            if self._asked == run.path:
                self._taken = outcome, time.time()
                self.state.redraw()

        self.state.monitor.take_stacks(keep)

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        if self._asked != run.path:
            return f"Press {KEY} to take this run's stacks."
        if self._taken is None:
            return "Looking at each rank for a few seconds ..."
        report, when = self._taken
        if isinstance(report, InputError):
            return str(report)
        # Not at the top, where it would delay the first frame.
        from tui.text.stacks import report_lines, shorten_path

        lines: list[Line] = []
        for role, text in report_lines(report):
            if role in ("own", "library", "blank"):
                lines.append([(shorten_path(text, width - 2), _STYLES.get(role, ""))])
            else:
                lines += wrapped(text, width - 2, _STYLES[role])
        self._rows = max(height - 2, 1)
        self._top = max(min(self._top, len(lines) - self._rows), 0)
        origin = "from the log" if report.origin == "log" else f"taken at {numbers.time_of_day(when)}"
        more = ", ↑↓ scroll" * (len(lines) > self._rows)
        return box("stacks", lines[self._top :], width, height, origin + more)

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        return [(KEY, "again"), ("esc", "back"), *playback]

    def handle_key(self, key: str) -> bool:
        moves = {"up": -1, "down": 1, "pageup": -self._rows, "pagedown": self._rows}
        if key in moves:
            self._top += moves[key]
        elif key == "escape":
            self.state.view = "overview"
        return key in moves or key == "escape"
