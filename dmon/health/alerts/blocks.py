"""Array functions for the alert rules: statistics of blocks of readings, and ranges where a test holds."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dmon.model.curve import Curve
from parsers.events import Floats

# The median of this many readings ignores a pause for evaluation or a checkpoint.
BLOCK = 10
# Most rules look no further back than this many readings. A multiple of every block size.
LOOKBACK = 200
# A new level that has held for this many readings is the usual one, and ends the alert on the change.
LASTING_READINGS = 1000
# Windows overlap, so a sorted copy of all of them would take many times the curve's memory.
SORTED_AT_ONCE = 1000


def from_step(curve: Curve, step: float, lookback: int = LOOKBACK) -> Curve:
    """The readings that a rule needs to judge those from this step on, cut at a block's border."""
    row = int(curve.step.searchsorted(step))
    return curve[max((row - lookback) // LOOKBACK, 0) * LOOKBACK :]


def in_blocks(values: Floats, size: int = BLOCK) -> Floats:
    return values[: len(values) // size * size].reshape(-1, size)


def medians(rows: Floats) -> Floats:
    """Of each row. NaN sorts last, so a few of them change nothing."""
    middle: Floats = np.sort(rows, axis=1)[:, rows.shape[1] // 2]
    return middle


def windows_before(values: Floats, size: int) -> Floats:
    """For each value, the `size` values before it. NaN stands for those before the first."""
    return sliding_window_view(np.concatenate([np.full(size, np.nan), values]), size)[:-1]


def quantiles(rows: Floats, share: float) -> Floats:
    """Of each row's numbers; NaN for a row that has none."""
    picked = np.empty(len(rows))
    for first in range(0, len(rows), SORTED_AT_ONCE):
        ordered = np.sort(rows[first : first + SORTED_AT_ONCE], axis=1)
        last = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
        places = np.rint(last * share).astype(np.intp)
        picked[first : first + SORTED_AT_ONCE] = ordered[np.arange(len(ordered)), places]
    return picked


def stretches(
    holds: NDArray[np.bool_], least: int = 1, gap: int = 1
) -> Iterator[tuple[int, int, int | None]]:
    """Where a condition began, where it had held `least` times in a row, and where it passed.

    It has passed once it fails `gap` times in a row, and until then the end is None.
    """
    edges = np.flatnonzero(np.diff(holds, prepend=False, append=False)).tolist()
    began, ended = None, 0
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        if began is not None and start - ended >= gap:
            yield began, began + least - 1, ended
            began = None
        if began is None and stop - start >= least:
            began = start
        ended = stop
    if began is not None:
        yield began, began + least - 1, ended if len(holds) - ended >= gap else None


def end_of_change(is_back: NDArray[np.bool_], longest: int) -> tuple[int | None, bool]:
    """After how many entries a change of level has ended, and whether it did so by lasting for `longest`."""
    if is_back[:longest].any():
        return int(is_back.argmax()), False
    return (longest, True) if len(is_back) > longest else (None, False)


def step_at(curve: Curve, row: int | None) -> int | None:
    return None if row is None or row >= len(curve) else int(curve.step[row])


def change_point(holds: NDArray[np.bool_]) -> int:
    """The index that best separates the entries where a condition fails from later ones where it holds."""
    return int(np.append(0, np.cumsum(np.where(holds, -1, 1))).argmax())


def on_steps(curve: Curve, steps: Floats) -> Curve:
    """The curve's entries for these steps, and NaN for those that it lacks."""
    nearest = curve[np.minimum(curve.step.searchsorted(steps), len(curve) - 1)]
    return Curve(*(np.where(nearest.step == steps, column, np.nan) for column in nearest.columns))
