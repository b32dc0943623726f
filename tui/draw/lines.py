"""Styled lines. Text is never parsed as markup, and is made safe where a line is fitted to its room."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TypeAlias

from rich.cells import cell_len, set_cell_size

from tui.text import plain

# Pieces of text, each with a style as Rich spells one.
Line: TypeAlias = list[tuple[str, str]]

# Only the terminal's own 16 colours, on its own background, so that any palette, dark or light, reads.
FAINT = "dim"
KEY = "bold cyan"
CURSOR = "reverse"
TONES = {"good": "green", "calm": "", "warning": "bold yellow", "bad": "bold red"}
# No state is told by colour alone.
SIGNS = {"good": "✓", "calm": "·", "warning": "▲", "bad": "✗"}
STATE_STYLES = {
    "running": "green",
    "finished": "blue",
    "starting": "cyan",
    "queued": "cyan",
    "slow": "bold yellow",
    "silent": "yellow",
    "stopped": "yellow",
    "waiting": "yellow",
    "hung": "bold red",
    "failed": "bold red",
}
SERIES = ("cyan", "magenta", "green", "yellow", "blue", "red")

_ASCII = {
    **dict(zip("╭╮╰╯─│┤└┊━▲◆●×↻✓✗·…▶‖→←↑↓°▸", "++++-|++:#!*oxR+X-~>|><^v >", strict=True)),
    **dict(zip("▁▂▃▄▅▆▇", "_.-=+*#", strict=True)),
}


def _ascii_for_braille(dots: int) -> str:
    top, bottom = dots & 0x1B, dots & 0xE4
    return (
        " "
        if not dots
        else "|"
        if dots & 0x09 and dots & 0xC0
        else "-"
        if top and bottom
        else "'"
        if top
        else "."
    )


_ASCII_TABLE = str.maketrans(
    {**_ASCII, **{chr(0x2800 + dots): _ascii_for_braille(dots) for dots in range(256)}}
)


def to_ascii(text: str) -> str:
    """Of the same width."""
    text = text.translate(_ASCII_TABLE)
    return (
        text if text.isascii() else "".join(char if char.isascii() else "?" * cell_len(char) for char in text)
    )


def width_of(line: Line) -> int:
    return sum(cell_len(plain(text)) for text, _ in line)


def fit(line: Line, width: int) -> Line:
    """Exactly this wide. What is cut ends in an ellipsis."""
    fitted: Line = []
    pieces = [(plain(text), style) for text, style in line if text]
    too_wide = sum(cell_len(text) for text, _ in pieces) > width
    room = max(width - too_wide, 0)
    for text, style in pieces:
        if (needed := cell_len(text)) > room:
            return [*fitted, (set_cell_size(text, room) + "…" * (width > 0), style)]
        fitted.append((text, style))
        room -= needed
    return [*fitted, (" " * room, "")] if room else fitted


def spread(left: Line, right: Line, width: int) -> Line:
    """One part at each edge. The left one gives way."""
    return fit([*fit(left, max(width - width_of(right), 0)), *right], width)


def styled(line: Line, style: str) -> Line:
    return [(text, style) for text, _ in line]


def wrapped(text: str, width: int, style: str = "", most: int | None = None) -> list[Line]:
    lines = textwrap.wrap(
        plain(text), max(width, 4), max_lines=most, placeholder=" …", break_on_hyphens=False
    )
    return [[(line, style)] for line in lines]


def centred(text: str, width: int, height: int) -> list[Line]:
    """A word on why a place is empty."""
    lines = wrapped(text, width - 4, FAINT, max(height, 1))
    indented: list[Line] = [[(" " * ((width - width_of(line)) // 2), ""), *line] for line in lines]
    return [*[[] for _ in range((height - len(lines)) // 2)], *indented]


def block(lines: Iterable[Line], width: int, height: int) -> list[Line]:
    fitted = [fit(line, width) for line, _ in zip(lines, range(height), strict=False)]
    return fitted + [fit([], width)] * (height - len(fitted))


def box(title: Line, lines: Sequence[Line], width: int, height: int, note: str = "") -> list[Line]:
    """`lines` go inside, where there are two columns and two rows fewer.

    The note goes top right if it fits.
    """
    inner = max(width - 2, 0)
    head: Line = [(" ", ""), *title, (" ", "")]
    head = fit(head, min(width_of(head), inner))
    tail = f" {plain(note)} ─" if note else ""
    tail = tail if width_of(head) + cell_len(tail) <= inner else ""
    top = [("╭", FAINT), *head, ("─" * (inner - width_of(head) - cell_len(tail)) + tail + "╮", FAINT)]
    sides: list[Line] = [[("│", FAINT), *line, ("│", FAINT)] for line in block(lines, inner, height - 2)]
    return [top, *sides, [("╰" + "─" * inner + "╯", FAINT)]][:height]


def beside(*blocks: Sequence[Line]) -> list[Line]:
    return [[piece for line in lines if line for piece in line] for lines in zip_longest(*blocks)]


def shares(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def progress_bar(share: float, width: int, style: str) -> Line:
    done = round(min(max(share, 0.0), 1.0) * width)
    return [("━" * done, style), ("─" * (width - done), FAINT)]
