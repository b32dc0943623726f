"""What every view is given, and what it can do."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dmon.live import Monitor, Update, ViewRequest
from dmon.snapshot import Snapshot
from tui.draw.lines import Line
from tui.lens import Lens


@dataclass
class Stage:
    """What the views share."""

    monitor: Monitor
    # Asks for a line of text, and calls back with it as it is typed (False) and when it is entered (True).
    ask: Callable[[str, Callable[[str, bool], None]], None]
    # Switches to the view with this name, and returns it.
    show: Callable[[str], "View"]
    # May be called from any thread.
    redraw: Callable[[], object]
    update: Update = field(default_factory=Update)
    lens: Lens = field(default_factory=Lens)


class View:
    name = ""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def draw(self, run: Snapshot, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def hints(self) -> list[tuple[str, str]]:
        """Its most useful keys, for the last line of the screen."""
        return []

    def wishes(self) -> ViewRequest:
        return ViewRequest()

    def press(self, key: str) -> bool:
        """Returns whether the view took the key."""
        return False

    def click(self, x: int, y: int) -> None:
        """At a cell of the view."""

    def scroll(self, down: bool) -> None:
        self.press("down" if down else "up")
