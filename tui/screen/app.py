"""The Textual app: draws the monitor's updates, and routes keys and clicks."""

from dataclasses import dataclass, replace

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.message import Message

from dmon.live import Monitor, Update, ViewRequest
from tui.draw.lines import Line, block
from tui.screen import clipboard
from tui.screen.canvas import Canvas
from tui.screen.footer import footer, seek_bar, seek_share
from tui.screen.header import header
from tui.screen.help_panel import help_panel
from tui.text.styles import CURSOR, KEY
from tui.text.verdict import verdict_lines
from tui.views import playback_keys
from tui.views.events import EventsTab
from tui.views.metrics import HEADLINE_KEY, MetricsTab
from tui.views.output import OutputTab
from tui.views.overlay import OverlayView
from tui.views.overview import OverviewTab
from tui.views.profile import ProfileTab
from tui.views.rank_detail import RankDetail
from tui.views.ranks import RanksTab
from tui.views.runs import RunPicker
from tui.views.stacks import KEY as STACKS_KEY
from tui.views.stacks import StacksView
from tui.views.view import FooterKeys, Prompt, ScreenState, View, ViewName

TABS: dict[ViewName, type[View]] = {
    "overview": OverviewTab,
    "ranks": RanksTab,
    "metrics": MetricsTab,
    "output": OutputTab,
    "events": EventsTab,
    "profile": ProfileTab,
}
VIEWS: dict[ViewName, type[View]] = {**TABS, "rank": RankDetail, "runs": RunPicker, "stacks": StacksView}
COPIED_EVIDENCE_LINES = 24
RUNS_HINT = "There are other runs here. Press r for their leaderboard."


@dataclass
class Updated(Message):
    """From another thread: the monitor's update, the error that ended it, or None to redraw only."""

    update: Update | Exception | None


class DmonApp(App[None]):
    """The screen. Where a key goes depends on which of three states it is in.

    prompt  A view has set `state.prompt`. Keys edit its text, until enter or escape.
    help    `?` has set `_help_top`. Up and down scroll the list of keys, and any other key closes it.
    view    Otherwise. The current view gets the key first, and the app gets those that it does not handle.
    """

    CSS = "Screen, Canvas { background: ansi_default; color: ansi_default; overflow: hidden; height: 100% }"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS = (Binding("ctrl+c", "quit", priority=True),)  # type: ignore[assignment]

    def __init__(self, monitor: Monitor, ascii_only: bool = False, label: str = "") -> None:
        """`label` always stands beside the run's state."""
        super().__init__(ansi_color=True)
        self.canvas = Canvas(self._draw, ascii_only)
        self._label = label
        self._begin(monitor)

    def _begin(self, monitor: Monitor) -> None:
        self.state = ScreenState(monitor, lambda: self.post_message(Updated(None)))
        self._views = {name: view(self.state) for name, view in VIEWS.items()}
        self._overlay_view = OverlayView(self.state)
        self._help_top: int | None = None
        # Stands in place of the footer until the next key.
        self._reply = ""
        self._request = ViewRequest()
        # The alerts and failures that need no bell. None until the run has loaded.
        self._announced: set[object] | None = None
        self._view_top, self._tab_ends = 0, [0]

    @property
    def view(self) -> View:
        is_overlay = self.state.view == "overview" and self.state.update.overlay
        return self._overlay_view if is_overlay else self._views[self.state.view]

    @property
    def _described(self) -> Update:
        """In an overlay, the header and the verdict speak of the highlighted run."""
        update = self.state.update
        others = update.overlay if self.view is self._overlay_view else ()
        run = next((each for each in others if each.path == self.state.highlighted), None)
        return replace(update, run=run, job=None) if run else update

    @property
    def _tab(self) -> ViewName:
        return "ranks" if self.state.view == "rank" else self.state.view

    @property
    def _offer(self) -> str:
        """What follows the verdict of a live job whose steps have stopped for no known reason."""
        run = self.state.update.run
        is_unexplained = run and not run.diagnosis and (run.state == "silent" or run.concern == "no_steps")
        is_offered = is_unexplained and not self.state.update.playback and self.state.view != "stacks"
        is_offered = is_offered and self._described.run is run
        return f" Press {STACKS_KEY} to see where each rank stands." if is_offered else ""

    def verdict(self, evidence_limit: int = 0) -> list[str]:
        """Of the run on the screen. One that is still loading has none."""
        update = self._described
        if update.run is None or update.loading is not None:
            return []
        as_of = ["As it stood at this point of the replay:"] if update.playback else []
        return [*as_of, *verdict_lines(update.run, evidence_limit)]

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        self._start()

    def _start(self) -> None:
        self.state.monitor.start(lambda update: self.post_message(Updated(update)))

    def on_unmount(self) -> None:
        self.state.monitor.stop()

    def on_updated(self, message: Updated) -> None:
        if isinstance(message.update, Exception):
            raise message.update
        if message.update:
            self._ring_for_new_alerts(message.update)
            self.state.update = message.update
        self._redraw()

    def on_key(self, event: events.Key) -> None:
        # "?" rather than Textual's "question_mark".
        is_character = event.is_printable and event.key != "space"
        key = event.character if is_character and event.character else event.key
        self._reply = ""
        if self.state.prompt:
            self._edit_prompt(self.state.prompt, key)
        elif key == "q":
            self.exit()
        elif self._help_top is not None:
            self._help_top = self._help_top + (1 if key == "down" else -1) if key in ("up", "down") else None
        elif not self.view.handle_key(key):
            self._handle_global_key(key)
        self._redraw()

    def on_click(self, event: events.Click) -> None:
        x, y, (width, height) = event.screen_x, event.screen_y, self.size
        if self._help_top is not None:
            self._help_top = None
        elif y == height - 1:
            clicked = (tab for tab, end in zip(TABS, self._tab_ends, strict=False) if x < end)
            self.state.view = next(clicked, self.state.view)
        elif y == height - 2 and self.state.update.playback:
            self.state.monitor.control_playback(playback_keys.seek_to(seek_share(x, width)))
        elif y >= self._view_top:
            self.view.handle_click(x, y - self._view_top)
        self._redraw()

    def on_mouse_scroll_down(self) -> None:
        self.view.handle_scroll(down=True)
        self._redraw()

    def on_mouse_scroll_up(self) -> None:
        self.view.handle_scroll(down=False)
        self._redraw()

    def _handle_global_key(self, key: str) -> None:
        tabs = list(TABS)
        if tab := {str(number): tab for number, tab in enumerate(tabs, 1)}.get(key):
            self.state.view = tab
        elif key in ("tab", "shift+tab"):
            current = tabs.index(self._tab) if self._tab in tabs else 0
            self.state.view = tabs[(current + (1 if key == "tab" else -1)) % len(tabs)]
        elif key == "r":
            self.state.view, self.state.has_seen_runs = "runs", True
        elif key == HEADLINE_KEY:
            self.state.view = "metrics"
        elif key == STACKS_KEY and isinstance(stacks := self._views["stacks"], StacksView):
            stacks.open()
        elif key in ("y", "Y"):
            self._copy(is_verdict=key == "y")
        elif key == "?":
            self._help_top = 0
        elif move := playback_keys.move_for(key, self.state.update):
            self.state.monitor.control_playback(move)

    def _copy(self, is_verdict: bool) -> None:
        if is_verdict and not (lines := self.verdict(COPIED_EVIDENCE_LINES)):
            self._reply = "There is no verdict yet. Y copies the screen's text."
            return
        if not is_verdict:
            lines = ["".join(text for text, _ in line).rstrip() for line in self.canvas.lines[:-1]]
        clipboard.copy(self, "\n".join(lines))
        self._reply = f"Sent the {'verdict' if is_verdict else 'screen'} to your terminal's clipboard."

    def _edit_prompt(self, prompt: Prompt, key: str) -> None:
        edits = {"escape": "", "backspace": prompt.text[:-1], "space": prompt.text + " "}
        prompt.text = prompt.text + key if len(key) == 1 else edits.get(key, prompt.text)
        prompt.on_change(prompt.text, key == "enter")
        if key in ("enter", "escape"):
            self.state.prompt = None

    def _redraw(self) -> None:
        self.canvas.redraw()
        if (request := self.view.request()) != self._request:
            self._request = request
            self.state.monitor.request(request)

    def _ring_for_new_alerts(self, update: Update) -> None:
        """Not for those that a run already had when it was opened, and not during playback."""
        run, before = update.run, self.state.update.run
        if run is None or update.loading is not None or before is None or before.path != run.path:
            self._announced = None
        if run is None or update.loading is not None or update.playback:
            return
        current: set[object] = {alert.key for alert in run.alerts}
        if run.diagnosis and not run.diagnosis.planned:
            current.add((run.diagnosis.cause, run.attempts))
        if self._announced is not None and current - self._announced:
            self.bell()
        self._announced = current | (self._announced or set())

    def _draw(self, width: int, height: int) -> list[Line]:
        update = self.state.update
        hint = RUNS_HINT if update.has_other_runs and not (self.state.has_seen_runs or update.overlay) else ""
        top, bar = (
            header(self._described, width, height, self._label, self._offer, hint),
            seek_bar(update, width),
        )
        self._view_top, room = len(top), max(height - len(top) - len(bar) - 1, 0)
        content: list[Line] | str = []
        if self._help_top is not None:
            content, self._help_top = help_panel(width, room, self._help_top)
        elif update.run is None:
            progress = "" if update.loading is None else f" {update.loading:.0%}"
            content = (update.message or "Reading ...") + progress
        elif room >= 3:
            content = self.view.render(update.run, width, room)
        return [*top, *block(content, width, room), *bar, self._last_line(width)]

    def _last_line(self, width: int) -> Line:
        if prompt := self.state.prompt:
            return [(f" {prompt.label}: ", KEY), (prompt.text[-max(width - 12, 1) :], ""), (" ", CURSOR)]
        if self._reply:
            return [(f" {self._reply}", "bold")]
        line, self._tab_ends = footer(list(TABS), self._tab, self._footer_keys(), width)
        return line

    def _footer_keys(self) -> FooterKeys:
        return self.view.footer_keys(playback_keys.FOOTER_KEYS if self.state.update.playback else [])
