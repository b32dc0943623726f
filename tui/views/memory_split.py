"""A box with a bar for each part of a GPU's memory."""

import math

from dmon import words
from dmon.snapshot import MemorySplit
from tui.draw.lines import Line, box, fit, horizontal, progress_bar, with_bottom
from tui.text import memory
from tui.text.styles import DIM

NAME_WIDTH, SIZE_WIDTH = 17, 9
# A narrower column has no room for a bar.
MIN_COLUMN_WIDTH, MAX_COLUMNS = 36, 4


def split_box(
    split: MemorySplit, rank: int | None, width: int, max_height: int, note: str = ""
) -> list[Line]:
    """Two columns, or more where that is too high. Nothing if it cannot be shown whole."""
    parts, most = memory.parts(split), min(max((width - 2) // MIN_COLUMN_WIDTH, 1), MAX_COLUMNS)
    heights = (math.ceil(len(parts) / columns) for columns in range(min(2, most), most + 1))
    if not (height := next((each for each in heights if each + 2 <= max_height), 0)):
        return []
    column_width = (width - 2) // math.ceil(len(parts) / height)
    largest = max(parts[:-1], key=lambda part: part[1])
    cells = [_cell(part, split.total_bytes, column_width, part is largest) for part in parts]
    lines = horizontal(*(cells[at : at + height] for at in range(0, len(cells), height)))
    boxed = box(memory.title(split, rank), lines, width, height + 2, note)
    return with_bottom(boxed, [(f" {memory.remark(split)} ", "")])


def _cell(part: memory.Part, total: int, width: int, is_largest: bool) -> Line:
    name, count = part
    text = f" {name:<{NAME_WIDTH}} {words.size(count):>{SIZE_WIDTH}} "
    bar = progress_bar(count / total, max(width - len(text) - 1, 0), DIM if name == "free" else "blue")
    return fit([(text, "bold" if is_largest else ""), *bar], width)
