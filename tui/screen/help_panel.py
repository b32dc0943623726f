"""The list of keys that `?` opens. A test checks that docs/screen.md has the same list."""

from tui.draw.lines import Line, block, box, horizontal
from tui.text.styles import KEY

KEYS: dict[str, list[tuple[str, str]]] = {
    "Everywhere": [
        ("1-6 tab", "switch view"),
        ("r S", "leaderboard; ranks' stacks"),
        ("↑↓ enter", "move and open"),
        ("y Y", "copy the verdict; screen"),
        ("? q", "help, quit"),
    ],
    "Charts": [
        ("s l", "smoothing, log scale"),
        ("x", "by step, time or tokens"),
        ("+ - 0", "zoom in, out, reset"),
        ("←→", "cursor with values"),
        ("H L", "pan"),
    ],
    "Ranks and runs": [
        ("o O", "sort or shade by; reverse"),
        ("g", "ranks as a grid or table"),
        ("space a", "overlay a run; all runs"),
    ],
    "Replay, or a live run's past": [
        ("space", "play or pause"),
        ("< >", "slower, faster"),
        (", .", "one step back, forward"),
        ("[ ]", "seek back, forward"),
        ("a A", "next, previous alert"),
        ("{ }", "to the start; end or live"),
    ],
    "Output, metrics and profile": [
        ("/", "search, or filter metrics"),
        ("m", "pick the headline metric"),
        ("n N", "next, previous match"),
        ("e", "first error"),
        ("←→", "all ranks, or one"),
        ("g f", "to the start; follow"),
        ("H L", "scroll sideways"),
        ("w", "last minute, or whole run"),
    ],
}
COLUMN_WIDTH = 38


def help_panel(width: int, height: int, top: int) -> tuple[list[Line], int]:
    """The list from line `top` on, and `top` clamped to what can be scrolled."""
    sections: list[list[Line]] = [
        [[(f" {title}", "bold")], *([(f"  {keys:<9}", KEY), (what, "")] for keys, what in rows), []]
        for title, rows in KEYS.items()
    ]
    columns = [sections[:3], sections[3:]] if width >= 2 * COLUMN_WIDTH + 2 else [sections]
    stacked = [[line for section in column for line in section][:-1] for column in columns]
    size = min(COLUMN_WIDTH, width - 2), max(map(len, stacked))
    lines = horizontal(*(block(column, *size) for column in stacked))
    top = max(min(top, len(lines) - height + 2), 0)
    note = "↑↓ scroll" if len(lines) > height - 2 else "any key closes this"
    return box("keys", lines[top:], width, height, note), top
