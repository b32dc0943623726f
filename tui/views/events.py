"""Tab 5, the events."""

import sys

from dmon.snapshot import RunEvent, Snapshot
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, box, wrapped
from tui.text import numbers
from tui.text.settings import assignments
from tui.text.styles import DIM, EVENT_SYMBOLS
from tui.text.summary import notices
from tui.text.tracebacks import evidence_lines
from tui.views.playback_keys import pause_at
from tui.views.view import FooterKeys, ScreenState, View

MAX_EVIDENCE_LINES = 200


class EventsTab(View):
    """Starts, checkpoints, notes, alerts, restarts and failures, with the highlighted one in full."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        # It starts on the last event, which is usually the one of interest.
        self._cursor: Cursor[RunEvent] = Cursor(index=sys.maxsize)
        self._detail_top, self._detail_rows = 0, 1

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        if not run.events:
            return "No events yet."
        rows = max(min(len(run.events), (height - 4) // (3 if run.diagnosis else 2) + 1), 1)
        shown, event = self._cursor.show(run.events, rows), self._cursor.row
        lines = self._cursor.highlight([_line(run, each) for each in shown], width - 2)
        listing = box("events", lines, width, rows + 2, f"{self._cursor.index + 1} of {len(run.events):,}")
        self._detail_rows = max(height - len(listing) - 2, 1)
        detail = _detail(run, event, width - 4)
        self._detail_top = max(min(self._detail_top, len(detail) - self._detail_rows), 0)
        detail = [[(" ", ""), *line] for line in detail[self._detail_top :]]
        more = "page down for more" if len(detail) > self._detail_rows else ""
        return [*listing, *box(event.kind, detail, width, height - len(listing), more)]

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        return [("↑↓", "event"), ("enter", "jump there"), *playback]

    def handle_key(self, key: str) -> bool:
        if key == "enter" and self._cursor.rows:
            position = self._cursor.row.position
            self.state.monitor.control_playback(pause_at(lambda *_: position))
            self.state.view = "overview"
        elif key in ("pageup", "pagedown"):
            self._detail_top += self._detail_rows * (1 if key == "pagedown" else -1)
        elif self._cursor.handle_key(key):
            self._detail_top = 0
        else:
            return False
        return True

    def handle_click(self, x: int, y: int) -> None:
        if 1 <= y <= self._cursor.page and self._cursor.handle_click(self._cursor.top + y - 1):
            self.handle_key("enter")


def _line(run: Snapshot, event: RunEvent) -> Line:
    symbol, style = EVENT_SYMBOLS.get(event.kind, ("·", ""))
    when = f"{numbers.clock(max(event.position - run.span.start, 0)):>8}  " if run.span.timed else ""
    step = "" if event.step is None else f"{run.step_unit} {event.step:,}"
    return [(f" {symbol} ", style), (when, DIM), (f"{step:<13} ", DIM), (event.text, "")]


def _last_start(run: Snapshot) -> RunEvent:
    """That of the attempt whose config the snapshot holds."""
    return next(event for event in reversed(run.events) if event.kind in ("start", "restart"))


def _detail(run: Snapshot, event: RunEvent, width: int) -> list[Line]:
    lines = wrapped(event.text, width)
    if event.kind == "start" and run.argv:
        lines += [[], *wrapped(" ".join(run.argv), width, DIM)]
    if event.kind in ("start", "restart") and run.config and event is _last_start(run):
        lines += [[], *(line for each in assignments(run.config) for line in wrapped(each, width))]
    # The diagnosed failure is at the snapshot's own position. Any before it ended an earlier attempt.
    if run.diagnosis and event.kind == "failure" and event.position == run.span.position:
        lines += wrapped(run.diagnosis.advice, width, "bold")
        for evidence in run.diagnosis.evidence:
            where, *text = evidence_lines(evidence, MAX_EVIDENCE_LINES)
            lines += [[], *wrapped(where, width, "cyan")]
            for line in text:
                lines += [[(line[at : at + width], "")] for at in range(0, len(line), max(width, 1))]
    for notice in notices(run):
        lines += [[], *wrapped(notice, width, "yellow")]
    return lines
