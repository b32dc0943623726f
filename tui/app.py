"""The Textual app: hands keys and clicks to the views, and draws what the monitor posts."""

from collections.abc import Callable
from dataclasses import dataclass

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.message import Message

from dmon.live import Monitor, Update, ViewRequest
from tui import chrome, transport
from tui.canvas import Canvas
from tui.draw.lines import CURSOR, KEY, Line, block, centred
from tui.views.events import Events
from tui.views.help import help_lines
from tui.views.metrics import Metrics
from tui.views.output import Output
from tui.views.overview import Overview
from tui.views.picker import Picker
from tui.views.rank_detail import RankDetail
from tui.views.ranks import Ranks
from tui.views.view import Stage, View

TABS = (Overview.name, Ranks.name, Metrics.name, Output.name, Events.name)


class Posted(Message):
    def __init__(self, update: Update | Exception | None) -> None:
        super().__init__()
        self.update = update


@dataclass
class Prompt:
    label: str
    answer: Callable[[str, bool], None]
    text: str = ""


class Dmon(App[None]):
    CSS = "Screen, Canvas { background: ansi_default; color: ansi_default; overflow: hidden; height: 100% }"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS = (Binding("ctrl+c", "quit", priority=True),)  # type: ignore[assignment]

    def __init__(self, monitor: Monitor, ascii_only: bool = False) -> None:
        super().__init__(ansi_color=True)
        self.stage = Stage(monitor, self._ask, self._show, lambda: self.post_message(Posted(None)))
        kinds = (Overview, Ranks, Metrics, Output, Events, RankDetail, Picker)
        self._views = {kind.name: kind(self.stage) for kind in kinds}
        self.view: View = self._views[Overview.name]
        self.canvas = Canvas(self._draw, ascii_only)
        self._prompt: Prompt | None = None
        # The first line of the list of keys, while that is open.
        self._help_top: int | None = None
        self._wishes = ViewRequest()
        self._announced: set[object] | None = None
        self._view_top, self._tab_ends = 0, [0]

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        self.stage.monitor.start(lambda update: self.post_message(Posted(update)))

    def on_unmount(self) -> None:
        self.stage.monitor.stop()

    def on_posted(self, message: Posted) -> None:
        if isinstance(message.update, Exception):
            raise message.update
        if message.update:
            self._ring_for_news(message.update)
            self.stage.update = message.update
        self._redraw()

    def on_key(self, event: events.Key) -> None:
        key = (
            event.character if event.is_printable and event.character and event.key != "space" else event.key
        )
        if self._prompt:
            self._type(self._prompt, key)
        elif key == "q":
            self.exit()
        elif self._help_top is not None:
            self._help_top = self._help_top + (1 if key == "down" else -1) if key in ("up", "down") else None
        elif not self.view.press(key):
            self._press(key)
        self._redraw()

    def on_click(self, event: events.Click) -> None:
        x, y, (width, height) = event.screen_x, event.screen_y, self.size
        if self._help_top is not None:
            self._help_top = None
        elif y == height - 1:
            self._show(
                next((tab for tab, end in zip(TABS, self._tab_ends, strict=False) if x < end), self.view.name)
            )
        elif y == height - 2 and self.stage.update.playback:
            self.stage.monitor.control_playback(transport.seek_to(chrome.share_at(x, width)))
        elif y >= self._view_top:
            self.view.click(x, y - self._view_top)
        self._redraw()

    def on_mouse_scroll_down(self) -> None:
        self.view.scroll(down=True)
        self._redraw()

    def on_mouse_scroll_up(self) -> None:
        self.view.scroll(down=False)
        self._redraw()

    def _press(self, key: str) -> None:
        if key in ("1", "2", "3", "4", "5"):
            self._show(TABS[int(key) - 1])
        elif key in ("tab", "shift+tab"):
            self._show(TABS[(TABS.index(self._tab()) + (1 if key == "tab" else -1)) % len(TABS)])
        elif key == "r":
            self._show(Picker.name)
        elif key == "?":
            self._help_top = 0
        elif move := transport.move_for(key, self.stage.update):
            self.stage.monitor.control_playback(move)

    def _type(self, prompt: Prompt, key: str) -> None:
        typed = " " if key == "space" else key if len(key) == 1 else ""
        prompt.text = (
            "" if key == "escape" else prompt.text[:-1] if key == "backspace" else prompt.text + typed
        )
        prompt.answer(prompt.text, key == "enter")
        if key in ("enter", "escape"):
            self._prompt = None

    def _ask(self, label: str, answer: Callable[[str, bool], None]) -> None:
        self._prompt = Prompt(label, answer)

    def _show(self, name: str) -> View:
        self.view = self._views[name]
        return self.view

    def _tab(self) -> str:
        return {RankDetail.name: Ranks.name, Picker.name: Overview.name}.get(self.view.name, self.view.name)

    def _redraw(self) -> None:
        self.canvas.redraw()
        if (wishes := self.view.wishes()) != self._wishes:
            self._wishes = wishes
            self.stage.monitor.request(wishes)

    def _ring_for_news(self, update: Update) -> None:
        """Not for what a run already held when it was opened, nor for its past."""
        run, before = update.run, self.stage.update.run
        if run is None or update.loading is not None or before is None or before.path != run.path:
            self._announced = None
        if run is None or update.loading is not None or update.playback:
            return
        news: set[object] = {alert.key for alert in run.alerts}
        news |= {(run.diagnosis.cause, run.attempts)} if run.diagnosis else set()
        if self._announced is not None and news - self._announced:
            self.bell()
        self._announced = news | (self._announced or set())

    def _draw(self, width: int, height: int) -> list[Line]:
        update = self.stage.update
        top = chrome.header(update, width, height)
        below = [chrome.timeline(update, update.playback, width)] if update.playback else []
        self._view_top, room = len(top), max(height - len(top) - len(below) - 1, 0)
        if self._help_top is not None:
            lines, self._help_top = help_lines(width, room, self._help_top)
        elif update.run is None:
            progress = "" if update.loading is None else f" {update.loading:.0%}"
            lines = centred((update.message or "Reading ...") + progress, width, room)
        else:
            lines = self.view.draw(update.run, width, room) if room >= 3 else []
        return [*top, *block(lines, width, room), *below, self._last_line(width)]

    def _last_line(self, width: int) -> Line:
        if prompt := self._prompt:
            return [(f" {prompt.label}: ", KEY), (prompt.text[-max(width - 12, 1) :], ""), (" ", CURSOR)]
        playing = (
            [("space", "play"), ("[]", "seek"), ("a", "alert"), ("}", "end")]
            if self.stage.update.playback
            else []
        )
        own = self.view.hints()
        hints = (
            own
            if self.view.name == Picker.name
            else [*playing, ("r", "runs"), *own]
            if self.view.name == Overview.name
            else own + playing
        )
        line, self._tab_ends = chrome.footer(
            TABS, "" if self.view.name == Picker.name else self._tab(), hints, width
        )
        return line
