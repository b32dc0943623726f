"""The screen with the list of jobs in front of it: enter opens a job's run, and escape leads back."""

import time
from dataclasses import dataclass

from textual import events
from textual.message import Message

from dmon import words
from dmon.catalog import Query
from dmon.jobs import ArraySource, JobList, ListUpdate, Source
from dmon.live import STUCK_S, Monitor, Update
from tui.draw.lines import Line
from tui.screen.app import DmonApp, Updated
from tui.text.job_verdicts import job_row
from tui.text.jobs import JobRow
from tui.views.jobs import JobsView
from tui.views.view import FooterKeys

BACK_KEY = "J"
# Ages and times left go on while nothing is posted.
REDRAW_S = 5.0


@dataclass
class Listed(Message):
    """From the list's thread: its update, or the error that ended it."""

    update: ListUpdate[JobRow] | Exception


@dataclass
class RunUpdated(Message):
    """From a monitor's thread, which may post once more after its run has been left."""

    monitor: Monitor
    update: Update | Exception


class JobsApp(DmonApp):
    """Without a source it opens on the query's run, and turns to a list if `--job` proves to be an array.

    Textual calls a handler of each class in turn, unless this one's prevents the default.
    """

    def __init__(self, query: Query, source: Source | None, ascii_only: bool = False) -> None:
        super().__init__(Monitor(query), ascii_only)
        self._query, self._shows_list = query, source is not None
        self._list = JobList(source, job_row) if source else None
        self.jobs = JobsView(unfolded=source is None)

    def verdict(self, evidence_limit: int = 0) -> list[str]:
        return self.jobs.verdict() if self._shows_list else super().verdict(evidence_limit)

    def _start(self) -> None:
        self.set_interval(REDRAW_S, self.canvas.redraw)
        if self._list:
            self._list.start(lambda update: self.post_message(Listed(update)))
        else:
            self._follow(self.state.monitor)

    def on_unmount(self) -> None:
        if self._list:
            self._list.stop()

    def on_listed(self, message: Listed) -> None:
        if isinstance(message.update, Exception):
            raise message.update
        first = self.jobs.take(message.update)
        self._open(first if self._shows_list else None)

    def on_run_updated(self, message: RunUpdated) -> None:
        if self._shows_list or message.monitor is not self.state.monitor:
            return
        if self._list is None and isinstance(message.update, Update) and message.update.is_array:
            self._list = JobList(ArraySource(self._query), job_row)
            self._list.start(lambda update: self.post_message(Listed(update)))
            self._show_list()
        else:
            self.on_updated(Updated(message.update))

    def on_key(self, event: events.Key) -> None:
        if self._shows_list and event.key not in ("q", "y", "Y"):
            event.prevent_default()
            self._reply = ""
            self._open(self.jobs.handle_key(event.key))

    def on_click(self, event: events.Click) -> None:
        if self._shows_list:
            event.prevent_default()
            self._open(self.jobs.handle_click(event.screen_y))

    def on_mouse_scroll_down(self) -> None:
        if self._shows_list:
            self._open(self.jobs.handle_key("down"))

    def on_mouse_scroll_up(self) -> None:
        if self._shows_list:
            self._open(self.jobs.handle_key("up"))

    def _open(self, row: JobRow | None) -> None:
        if row and row.query and self._list:
            self._list.is_wanted.clear()
            self._shows_list, self._label = False, "esc: jobs"
            self._begin(Monitor(row.query))
            self._follow(self.state.monitor)
        self.canvas.redraw()

    def _follow(self, monitor: Monitor) -> None:
        monitor.start(lambda update: self.post_message(RunUpdated(monitor, update)))

    def _show_list(self) -> None:
        assert self._list
        self.state.monitor.stop()
        # A monitor that never starts takes its place, which frees the run.
        self._begin(Monitor(self._query))
        self._shows_list = True
        self._list.is_wanted.set()
        self.canvas.redraw()

    def _handle_global_key(self, key: str) -> None:
        if self._list and key in ("escape", BACK_KEY):
            self._show_list()
        else:
            super()._handle_global_key(key)

    def _footer_keys(self) -> FooterKeys:
        keys = super()._footer_keys()
        back = BACK_KEY if any(key == "esc" for key, _ in keys) else "esc"
        return [(back, "jobs"), *keys] if self._list else keys

    def _draw(self, width: int, height: int) -> list[Line]:
        if not (self._list and self._shows_list):
            return super()._draw(width, height)
        waited = time.monotonic() - self._list.reading_since
        stuck = (
            f"The file system has not answered for {words.duration(waited)}." if waited > STUCK_S else None
        )
        lines = self.jobs.render(width, height, stuck)
        return [*lines[:-1], self._last_line(width)] if self._reply else lines
