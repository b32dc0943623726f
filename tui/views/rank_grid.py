"""Hosts by GPUs, shaded by one reading, in which the odd one out of a thousand is plain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dmon.snapshot import RankView, Snapshot
from tui.draw.lines import CURSOR, FAINT, STATE_STYLES, Line, fit
from tui.tables import Column
from tui.views.rank_table import blamed

# A reading is odd when it is this many median deviations from the median, and this share of the median or
# of a whole, so that ranks which agree to the fourth digit have no odd one among them.
ODD_DEVIATIONS, ODD_SHARE = 6.0, 0.05
_LEVELS = "▁▂▃▄▅▆▇"
LONGEST_HOST = 14
# Ranks whose host is unknown, and a host's ranks past this many, go on in rows of this length.
ROW_LENGTH = 16


@dataclass(frozen=True)
class Grid:
    lines: list[Line]
    legend: Line
    # The index of the rank drawn at each cell, and the line of the one under the cursor.
    cells: dict[tuple[int, int], int]
    cursor_line: int
    # How far the cursor's index moves for one line.
    stride: int


def grid(
    run: Snapshot, ranks: Sequence[RankView], column: Column[RankView], cursor: int, width: int, height: int
) -> Grid:
    hosts: dict[str, list[int]] = {}
    for index, rank in enumerate(ranks):
        hosts.setdefault(rank.host or "", []).append(index)
    rows = [
        (host, each[at : at + ROW_LENGTH])
        for host, each in hosts.items()
        for at in range(0, len(each), ROW_LENGTH)
    ]
    longest, name = max(len(each) for _, each in rows), min(max(len(host) for host, _ in rows), LONGEST_HOST)
    signs, legend = _signs(run, ranks, column)
    # The widest cells and names with which all hosts are on screen, or else the narrowest.
    for cell, label in ((3, name), (2, name), (1, name), (1, min(name, 3)), (1, 0)):
        size = label + 1 + bool(label) + longest * cell
        across = max(width // size, 1)
        if math.ceil(len(rows) / across) <= height:
            break
    # As few hosts in a line as will do, since a column of them reads best.
    across = min(math.ceil(len(rows) / height), across)
    lines: list[Line] = [[] for _ in range(math.ceil(len(rows) / across))]
    cells, cursor_line = {}, 0
    for number, (host, indices) in enumerate(rows):
        y, left = number // across, number % across * size
        # The end of a host's name is what tells it from the others.
        line: Line = [(" ", ""), *fit([(host[-label:].rjust(label), FAINT)], label), (" " * bool(label), "")]
        for place, index in enumerate(indices):
            sign, style = signs[index]
            line += [
                (sign * max(cell - 1, 1), f"{style} {CURSOR}" if index == cursor else style),
                (" " * (cell > 1), ""),
            ]
            cells.update({(left + label + 1 + bool(label) + place * cell + x, y): index for x in range(cell)})
            cursor_line = y if index == cursor else cursor_line
        lines[y] += fit(line, size)
    return Grid(lines, legend, cells, cursor_line, across * longest)


def _signs(
    run: Snapshot, ranks: Sequence[RankView], column: Column[RankView]
) -> tuple[list[tuple[str, str]], Line]:
    marked = blamed(run)
    if not column.numeric or column.title in ("rank", "gpu"):
        signs = [
            (
                _LEVELS[3] if rank.state == run.state else rank.state[:1].upper() or "·",
                STATE_STYLES.get(rank.state, ""),
            )
            for rank in ranks
        ]
        shown = {
            marked.get(rank.rank, sign): rank.state
            for sign, rank in zip(signs, ranks, strict=True)
            if rank.state
        }
        legend: Line = [piece for sign, state in shown.items() for piece in (sign, (f" {state}  ", FAINT))]
    else:
        signs, legend = _shaded(np.array([column.value(rank) for rank in ranks], dtype=np.float64), column)
    return [marked.get(rank.rank, sign) for rank, sign in zip(ranks, signs, strict=True)], legend


def _shaded(values: np.ndarray, column: Column[RankView]) -> tuple[list[tuple[str, str]], Line]:
    if not len(known := values[np.isfinite(values)]):
        return [("·", FAINT)] * len(values), [("no rank has this reading", FAINT)]
    middle = float(np.median(known))
    whole = 1.0 if column.title in ("data", "wait") else abs(middle)
    reach = max(ODD_DEVIATIONS * float(np.median(np.abs(known - middle))), ODD_SHARE * whole, 1e-300)

    def sign(value: float) -> tuple[str, str]:
        if not math.isfinite(value):
            return "·", FAINT
        if abs(value - middle) > reach:
            return ("↑" if value > middle else "↓"), "bold red"
        return _LEVELS[round(((value - middle) / reach + 1) / 2 * (len(_LEVELS) - 1))], f"{FAINT} blue"

    span = f" {column.show(known.min())} to {column.show(known.max())}, median {column.show(middle)}   "
    return list(map(sign, values.tolist())), [
        (_LEVELS[::3], f"{FAINT} blue"),
        (span, FAINT),
        ("↑↓", "bold red"),
        (" odd", FAINT),
    ]
