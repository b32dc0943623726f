"""Starts, checkpoints, alerts, restarts and the failure, each a jump to that moment."""

from dataclasses import replace

from dmon.snapshot import RunEvent, Snapshot
from tui import figures
from tui.draw.lines import CURSOR, FAINT, Line, box, centred, fit, styled, wrapped
from tui.draw.table import Cursor
from tui.lens import MARK_SIGNS
from tui.status_text import evidence_lines, reading_remarks
from tui.views.view import Stage, View

MAX_EVIDENCE_LINES = 200


class Events(View):
    name = "events"

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        # It starts on the last event, which is the one that the person came for.
        self._cursor = Cursor(row=1 << 30)
        self._marks: tuple[RunEvent, ...] = ()
        self._detail_top, self._detail_rows = 0, 1

    def draw(self, run: Snapshot, width: int, height: int) -> list[Line]:
        if not run.events:
            return centred("No events yet.", width, height)
        self._marks = run.events
        rows = max(min(len(run.events), (height - 4) // (3 if run.diagnosis else 2) + 1), 1)
        visible = self._cursor.visible(len(run.events), rows)
        lines = [self._line(run, row, width - 2) for row in visible]
        note = f"{self._cursor.row + 1} of {len(run.events):,}"
        listing = box([("events", "bold")], lines, width, rows + 2, note)
        mark, self._detail_rows = run.events[self._cursor.row], max(height - len(listing) - 2, 1)
        detail = _detail(run, mark, width - 4)
        self._detail_top = max(min(self._detail_top, len(detail) - self._detail_rows), 0)
        shown: list[Line] = [[(" ", ""), *line] for line in detail[self._detail_top :]]
        more = "page down for more" if len(shown) > self._detail_rows else ""
        return [*listing, *box([(mark.kind, "bold")], shown, width, height - len(listing), more)]

    def hints(self) -> list[tuple[str, str]]:
        return [("↑↓", "event"), ("enter", "jump there")]

    def press(self, key: str) -> bool:
        if key == "enter" and self._marks:
            position = self._marks[min(self._cursor.row, len(self._marks) - 1)].position
            self.stage.monitor.control_playback(
                lambda playback, line: replace(playback.at(position, line), playing=False)
            )
            self.stage.show("overview")
        elif key in ("pageup", "pagedown"):
            self._detail_top += self._detail_rows * (1 if key == "pagedown" else -1)
        elif self._cursor.press(key, len(self._marks)):
            self._detail_top = 0
        else:
            return False
        return True

    def click(self, x: int, y: int) -> None:
        if 1 <= y <= self._cursor.page:
            if self._cursor.top + y - 1 == self._cursor.row:
                self.press("enter")
            self._cursor.row = self._cursor.top + y - 1

    def _line(self, run: Snapshot, row: int, width: int) -> Line:
        mark = run.events[row]
        sign, style = MARK_SIGNS.get(mark.kind, ("·", ""))
        when = f"{figures.clock(max(mark.position - run.span.start, 0)):>8}  " if run.span.timed else ""
        step = "" if mark.step is None else f"{run.step_unit} {mark.step:,}"
        line = fit([(f" {sign} ", style), (when, FAINT), (f"{step:<13} ", FAINT), (mark.text, "")], width)
        return styled(line, CURSOR) if row == self._cursor.row else line


def _detail(run: Snapshot, mark: RunEvent, width: int) -> list[Line]:
    lines = wrapped(mark.text, width)
    if mark.kind == "start" and run.argv:
        lines += [[], *wrapped(" ".join(run.argv), width, FAINT)]
    if run.diagnosis and mark.text == run.diagnosis.message:
        lines += wrapped(run.diagnosis.advice, width, "bold")
        for evidence in run.diagnosis.evidence:
            where, *text = evidence_lines(evidence, MAX_EVIDENCE_LINES)
            lines += [[], *wrapped(where, width, "cyan")]
            lines += [
                [(line[at : at + width], "")] for line in text for at in range(0, len(line), max(width, 1))
            ]
    for remark in reading_remarks(run):
        lines += [[], *wrapped(remark, width, "yellow")]
    return lines
