"""A cell for each rank, grouped by host and shaded by one reading, so that an outlier is easy to spot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dmon.snapshot import RankView, Snapshot
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, fit, simplify
from tui.text import numbers
from tui.text.columns import Column
from tui.text.styles import CURSOR, DIM, LEVELS, STATE_STYLES
from tui.text.tables import GPU, RANK
from tui.views.rank_table import fault_symbols

# An outlier is this many median deviations from the median. It also differs by this share of the median, or
# of 100%, so that ranks which agree to the fourth digit have no outlier.
OUTLIER_DEVIATIONS, OUTLIER_SHARE = 6.0, 0.05
MAX_HOST_WIDTH = 14
# A host with more ranks than this takes several rows. Ranks whose host is unknown count as one host.
ROW_LENGTH = 16


@dataclass(frozen=True)
class RankGrid:
    """A drawn grid, with what keys and clicks need to know of its layout."""

    lines: list[Line]
    legend: Line
    # For the place at which each host's cells begin, the indices of their ranks.
    starts: dict[tuple[int, int], list[int]]
    cell_width: int
    cursor_line: int
    # How far the cursor's index moves for one line.
    stride: int

    def index_at(self, x: int, y: int) -> int:
        """That of the rank which is drawn there, or -1."""
        for (left, line), indices in self.starts.items():
            if line == y and 0 <= (place := (x - left) // self.cell_width) < len(indices):
                return indices[place]
        return -1


def shades(column: Column[RankView]) -> bool:
    """Whether the column is a reading to shade by. For any other, the grid shows the ranks' states."""
    return column.numeric and column not in (RANK, GPU)


def rank_grid(
    run: Snapshot, cursor: Cursor[RankView], column: Column[RankView], width: int, height: int
) -> RankGrid:
    hosts: dict[str, list[int]] = {}
    for index, rank in enumerate(cursor.rows):
        hosts.setdefault(rank.host or "", []).append(index)
    rows = []
    for host, indices in hosts.items():
        rows += [(host, indices[at : at + ROW_LENGTH]) for at in range(0, len(indices), ROW_LENGTH)]
    longest, name = max(len(each) for _, each in rows), min(max(map(len, hosts)), MAX_HOST_WIDTH)
    symbols, legend = _by_reading(cursor.rows, column) if shades(column) else _by_state(run, cursor.rows)
    faults = fault_symbols(run)
    # The widest cells and names with which all hosts are on screen, or else the narrowest.
    for cell, label in ((3, name), (2, name), (1, name), (1, min(name, 3)), (1, 0)):
        indent = label + 1 + bool(label)
        size = indent + longest * cell
        across = max(width // size, 1)
        if math.ceil(len(rows) / across) <= height:
            break
    # As few hosts in a line as will do, since a column of them is easiest to read.
    across = min(math.ceil(len(rows) / height), across)
    lines: list[Line] = [[] for _ in range(math.ceil(len(rows) / across))]
    starts, cursor_line = {}, 0
    for number, (host, indices) in enumerate(rows):
        y, left = number // across, number % across * size + indent
        cells: Line = []
        for index in indices:
            symbol, style = faults.get(cursor.rows[index].rank, symbols[index])
            if index == cursor.index:
                style, cursor_line = f"{style} {CURSOR}", y
            cells += [(symbol * (cell - 1), style), (" ", "")] if cell > 1 else [(symbol, style)]
        # Host names differ at their ends, so a long one loses its start.
        title = [*fit([(host[-label:].rjust(label), DIM)], label), (" ", "")] if label else []
        lines[y] += simplify([(" ", ""), *title, *cells, (" " * (longest - len(indices)) * cell, "")])
        starts[left, y] = indices
    return RankGrid(lines, legend, starts, cell, cursor_line, across * longest)


def _by_state(run: Snapshot, ranks: Sequence[RankView]) -> tuple[list[tuple[str, str]], Line]:
    """Each rank's symbol, and the legend."""
    faults, symbols, states = fault_symbols(run), [], {}
    for rank in ranks:
        char = LEVELS[3] if rank.state == run.state else rank.state[:1].upper() or "·"
        symbols.append((char, STATE_STYLES.get(rank.state, "")))
        if rank.state:
            states[faults.get(rank.rank, symbols[-1])] = rank.state
    legend = [segment for symbol, state in states.items() for segment in (symbol, (f" {state}  ", DIM))]
    return symbols, legend


def _by_reading(ranks: Sequence[RankView], column: Column[RankView]) -> tuple[list[tuple[str, str]], Line]:
    values = np.array([column.value(rank) for rank in ranks], dtype=np.float64)
    if not len(known := values[np.isfinite(values)]):
        return [("·", DIM)] * len(values), [("no rank has this reading", DIM)]
    median = float(np.median(known))
    whole = 1.0 if column.format is numbers.percent else abs(median)
    limit = max(OUTLIER_DEVIATIONS * float(np.median(np.abs(known - median))), OUTLIER_SHARE * whole, 1e-300)

    def symbol(value: float) -> tuple[str, str]:
        if not math.isfinite(value):
            return "·", DIM
        if abs(value - median) > limit:
            return ("↑" if value > median else "↓"), "bold red"
        return LEVELS[round(((value - median) / limit + 1) / 2 * (len(LEVELS) - 1))], f"{DIM} blue"

    span = f" {column.format(known.min())} to {column.format(known.max())}, median {column.format(median)}   "
    legend = [(LEVELS[::3], f"{DIM} blue"), (span, DIM), ("↑↓", "bold red"), (" outlier", DIM)]
    return list(map(symbol, values.tolist())), legend
