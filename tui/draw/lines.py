"""Styled lines, and boxes of them. Text is never parsed as markup, and `fit` strips its escape sequences."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import TypeAlias

from rich.cells import cell_len, set_cell_size

from tui.text.escapes import plain
from tui.text.styles import DIM, KEY

# Segments of text, each with a style in Rich's syntax.
Line: TypeAlias = list[tuple[str, str]]


def width_of(line: Line) -> int:
    return sum(cell_len(plain(text)) for text, _ in line)


def fit(line: Line, width: int) -> Line:
    """Pad or crop to exactly this width. A cropped line ends in an ellipsis."""
    fitted: Line = []
    segments = [(plain(text), style) for text, style in line if text]
    too_wide = sum(cell_len(text) for text, _ in segments) > width
    room = max(width - too_wide, 0)
    for text, style in segments:
        if (needed := cell_len(text)) > room:
            return [*fitted, (set_cell_size(text, room) + "…" * (width > 0), style)]
        fitted.append((text, style))
        room -= needed
    return [*fitted, (" " * room, "")] if room else fitted


def simplify(segments: Iterable[tuple[str, str]]) -> Line:
    """Join neighbouring segments of one style. Each change of style sends some ten bytes to the terminal."""
    return [("".join(map(itemgetter(0), run)), style) for style, run in groupby(segments, itemgetter(1))]


def justify(left: Line, right: Line, width: int) -> Line:
    """One part at each edge. If they do not fit, the left one is cropped."""
    return fit([*fit(left, max(width - width_of(right), 0)), *right], width)


def wrapped(text: str, width: int, style: str = "", limit: int | None = None) -> list[Line]:
    wrapper = textwrap.TextWrapper(max(width, 4), max_lines=limit, placeholder=" …", break_on_hyphens=False)
    return [[(line, style)] for line in wrapper.wrap(plain(text))]


def block(content: Sequence[Line] | str, width: int, height: int) -> list[Line]:
    """Pad or crop to exactly this size. A string says why there is nothing to show, and is centred."""
    if isinstance(content, str):
        lines = wrapped(content, width - 4, DIM, max(height, 1))
        above: list[Line] = [[]] * ((height - len(lines)) // 2)
        content = above + [[(" " * ((width - width_of(line)) // 2), ""), *line] for line in lines]
    fitted = [fit(line, width) for line in content[: max(height, 0)]]
    return fitted + [fit([], width)] * (height - len(fitted))


def box(
    title: Line | str, content: Sequence[Line] | str, width: int, height: int, note: str = ""
) -> list[Line]:
    """A border around a block that has two columns and two rows fewer. The note goes top right if it fits."""
    inner = max(width - 2, 0)
    head: Line = [(" ", ""), *([(title, "bold")] if isinstance(title, str) else title), (" ", "")]
    head = fit(head, min(width_of(head), inner))
    tail = f" {plain(note)} ─" if note else ""
    tail = tail if width_of(head) + cell_len(tail) <= inner else ""
    top = [("╭", DIM), *head, ("─" * (inner - width_of(head) - cell_len(tail)) + tail + "╮", DIM)]
    sides: list[Line] = [[("│", DIM), *line, ("│", DIM)] for line in block(content, inner, height - 2)]
    return [top, *sides, [("╰" + "─" * inner + "╯", DIM)]][:height]


def with_bottom(boxed: list[Line], rule: Line) -> list[Line]:
    """A box with this line in its bottom border."""
    if len(boxed) < 2:
        return boxed
    inner = width_of(boxed[-1]) - 2
    rule = fit([*rule, ("─" * (inner - width_of(rule)), DIM)], inner)
    return [*boxed[:-1], [("╰", DIM), *rule, ("╯", DIM)]]


def key_hints(keys: Sequence[tuple[str, str]], width: int) -> Line:
    """For a box's bottom border: as many of the first keys as fit, each with what it does."""
    line: Line = []
    for key, what in keys:
        if width_of(hint := [(f" {key}", KEY), (f" {what} ", DIM)]) + width_of(line) <= width:
            line += hint
    return line


def horizontal(*blocks: Sequence[Line]) -> list[Line]:
    """The blocks side by side."""
    return [[segment for line in lines if line for segment in line] for lines in zip_longest(*blocks)]


def split_evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def progress_bar(share: float, width: int, style: str) -> Line:
    done = round(min(max(share, 0.0), 1.0) * width)
    return [("━" * done, style), ("─" * (width - done), DIM)]
