"""The bottom of the screen: a replay's seek bar, and the line of tabs and keys."""

from collections.abc import Sequence

from dmon.live import Update
from tui.draw.lines import Line, justify, width_of
from tui.text import numbers
from tui.text.styles import CURSOR, DIM, EVENT_SYMBOLS, KEY
from tui.views.view import FooterKeys

# The seek bar starts and ends this far from the screen's edges.
BAR_LEFT, BAR_RIGHT = 11, 19


def seek_bar(update: Update, width: int) -> list[Line]:
    """One line during playback, and otherwise none."""
    if not (update.run and (playback := update.playback)):
        return []
    span, size = update.run.span, max(width - BAR_LEFT - BAR_RIGHT, 1)
    done, whole = playback.position - span.start, span.end - span.start

    def cell(position: float) -> int:
        return round(min(max((position - span.start) / (whole or 1), 0), 1) * (size - 1))

    head = cell(playback.position)
    cells = [("━", "cyan")] * head + [("─", DIM)] * (size - head)
    for kind, symbol in EVENT_SYMBOLS.items():
        for event in update.all_events:
            if event.kind == kind:
                cells[cell(event.position)] = symbol
    cells[head] = ("●", "bold cyan")
    where = " / ".join(numbers.clock(each) if span.timed else f"{each + 1:,.0f}" for each in (done, whole))
    speed = f" {'▶' if playback.playing else '‖'} {numbers.short(playback.speed)}×"
    return [[(speed.ljust(BAR_LEFT), "bold"), *cells, (where.rjust(BAR_RIGHT - 1), "")]]


def seek_share(x: int, width: int) -> float:
    """How far along the seek bar a click is."""
    return (x - BAR_LEFT) / max(width - BAR_LEFT - BAR_RIGHT - 1, 1)


def footer(tabs: Sequence[str], active: str, keys: FooterKeys, width: int) -> tuple[Line, list[int]]:
    """The line, and the column at which each tab ends."""
    ending: Line = [(" ?", KEY), (" help", ""), ("  q", KEY), (" quit ", "")]
    all_fit = sum(len(tab) + 4 for tab in tabs) + width_of(ending) <= width
    line: Line = []
    ends = []
    for number, tab in enumerate(tabs, 1):
        if tab == active:
            line.append((f" {number} {tab} ", f"bold {CURSOR}"))
        else:
            line += [(f" {number}", KEY), (f" {tab} " * all_fit, "")]
        ends.append(width_of(line))
    for key, description in keys:
        if width_of([*line, *ending]) + len(key) + len(description) + 4 <= width:
            line += [(f"  {key}", KEY), (f" {description}", DIM)]
    return justify(line, ending, width), ends
