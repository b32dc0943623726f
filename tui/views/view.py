"""The base class of the views, and the state that they share with the app."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from dmon.live import Monitor, Update, ViewRequest
from dmon.snapshot import Snapshot
from tui.charts.chart_view import ChartView
from tui.draw.lines import Line

ViewName: TypeAlias = Literal[
    "overview", "ranks", "metrics", "output", "events", "profile", "rank", "runs", "stacks"
]
# Each key, with a word for what it does.
FooterKeys: TypeAlias = list[tuple[str, str]]


@dataclass
class Prompt:
    """A line of input in place of the footer."""

    label: str
    # Called after each key with the text, and with whether it was submitted.
    on_change: Callable[[str, bool], None]
    text: str = ""


@dataclass
class ScreenState:
    """What the screen shows. A view changes it in answer to a key, and the app then redraws."""

    monitor: Monitor
    # May be called from any thread.
    redraw: Callable[[], object]
    update: Update = field(default_factory=Update)
    view: ViewName = "overview"
    # The rank that the view of one rank shows.
    rank: int = 0
    # Among overlaid runs. None is the shown one.
    highlighted: Path | None = None
    has_seen_runs: bool = False
    chart_view: ChartView = field(default_factory=ChartView)
    prompt: Prompt | None = None


class View:
    """Draws the part of the screen between header and footer, and gets keys before the app does."""

    def __init__(self, state: ScreenState) -> None:
        self.state = state

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        """The lines, or a sentence that says why there are none."""
        raise NotImplementedError

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        """The most useful keys first, since a narrow footer drops the last."""
        return playback

    def request(self) -> ViewRequest:
        """What the view needs from the monitor, beyond the run's snapshot."""
        return ViewRequest()

    def handle_key(self, key: str) -> bool:
        """Returns whether the view handled the key."""
        return False

    def handle_click(self, x: int, y: int) -> None:
        """The cell is relative to the view."""

    def handle_scroll(self, down: bool) -> None:
        self.handle_key("down" if down else "up")
