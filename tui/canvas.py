"""The one kind of widget that dmon has: it draws lines, and repaints only the cells that changed."""

from collections.abc import Callable
from functools import lru_cache
from itertools import groupby

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from tui.draw.lines import Line, block, to_ascii, width_of

_style = lru_cache(maxsize=None)(Style.parse)


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, draw: Callable[[int, int], list[Line]], ascii_only: bool) -> None:
        super().__init__()
        self._draw, self._ascii_only = draw, ascii_only
        self.lines: list[Line] = []

    def redraw(self) -> None:
        width, height = self.size
        if not width or not height:
            return
        before, self.lines = (
            self.lines,
            [_merged(line) for line in block(self._draw(width, height), width, height)],
        )
        if len(before) != len(self.lines) or width_of(before[0]) != width:
            self.refresh()
        elif changed := [
            _change(old, new, y, width)
            for y, (old, new) in enumerate(zip(before, self.lines, strict=True))
            if old != new
        ]:
            self.refresh(*changed)

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else []
        return Strip(
            [Segment(to_ascii(text) if self._ascii_only else text, _style(style)) for text, style in line]
        )


def _merged(line: Line) -> Line:
    """Each change of style costs some ten bytes on the link."""
    return [
        ("".join(text for text, _ in pieces), style)
        for style, pieces in groupby(line, lambda piece: piece[1])
    ]


def _change(old: Line, new: Line, y: int, width: int) -> Region:
    same_start = next(
        index for index, (a, b) in enumerate(zip([*old, None], [*new, ()], strict=False)) if a != b
    )
    same_end = next(
        index
        for index, (a, b) in enumerate(zip([*old[::-1], None], [*new[::-1], ()], strict=False))
        if a != b
    )
    start, end = width_of(new[:same_start]), width - width_of(new[len(new) - same_end :])
    return Region(start, y, max(end - start, 1), 1)
