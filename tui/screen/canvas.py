"""The app's only widget."""

from collections.abc import Callable
from functools import cache
from itertools import takewhile

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from tui.draw.ascii import to_ascii
from tui.draw.lines import Line, block, simplify, width_of

_style = cache(Style.parse)


class Canvas(Widget):
    """Shows the lines that `draw` returns for its size, and repaints only the cells that changed."""

    ALLOW_SELECT = False

    def __init__(self, draw: Callable[[int, int], list[Line]], ascii_only: bool) -> None:
        super().__init__()
        self._draw, self._encode = draw, to_ascii if ascii_only else str
        self.lines: list[Line] = []

    def redraw(self) -> None:
        width, height = self.size
        if not width or not height:
            return
        before, self.lines = self.lines, list(map(simplify, block(self._draw(width, height), width, height)))
        if len(before) != height or width_of(before[0]) != width:
            self.refresh()
            return
        for y, (old, new) in enumerate(zip(before, self.lines, strict=True)):
            if old != new:
                start, end = _common_width(old, new), width - _common_width(old[::-1], new[::-1])
                self.refresh(Region(start, y, max(end - start, 1), 1))

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else []
        return Strip([Segment(self._encode(text), _style(style)) for text, style in line])


def _common_width(old: Line, new: Line) -> int:
    """The width of the segments that both lines start with."""
    common = takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))
    return width_of([segment for segment, _ in common])
