"""Merges the ranks' tables into one curve, a range of steps at a time, which bounds the memory it takes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise

import numpy as np

from dmon.model import curve
from dmon.model.curve import EMPTY_CURVE, Curve
from dmon.model.reading.table import Metric, Table, last_for_each_step
from parsers.events import FIRST_VALUE, LINE, STEP, TIME, Floats

# A range holds about this many readings, which fit the processor's cache, but no fewer steps than the second
# figure, since each range costs a visit to every rank.
READINGS_AT_ONCE, MIN_STEPS_AT_ONCE = 32_000, 1000
# From this many steps on, a call for each rank costs less than a copy of all ranks.
LONG_STEPS = 500


def step_ranges(tables_by_rank: dict[int, list[Table]], from_step: float) -> Iterator[tuple[float, float]]:
    """Half-open ranges that cover every step from this one on."""
    first = max(next(iter(tables_by_rank.values())), key=len)
    size = max(READINGS_AT_ONCE // sum(map(len, tables_by_rank.values())), MIN_STEPS_AT_ONCE)
    borders = first.data[STEP, first.first_row_from(from_step) + size :: size].tolist()
    return pairwise([from_step, *borders, math.inf])


def of_ranks(
    tables_by_rank: dict[int, list[Table]], name: Metric, from_step: float, before_step: float
) -> list[Curve]:
    """One curve for each set of ranks that report the same steps, as nearly always all of them do."""
    alike: defaultdict[bytes, list[tuple[int, Floats, Floats]]] = defaultdict(list)
    last_key, group = b"", alike[b""]
    for rank in sorted(tables_by_rank, reverse=True):
        steps, times, values = of_rank(tables_by_rank[rank], name, from_step, before_step)
        # Comparing the steps costs far less than hashing them.
        if (key := steps.tobytes()) != last_key:
            last_key, group = key, alike[key]
        group.append((rank, times, values))
    del alike[b""]
    return [_across_ranks(np.frombuffer(steps), *zip(*ranks, strict=True)) for steps, ranks in alike.items()]


def of_rank(
    tables: list[Table], name: Metric, from_step: float = -math.inf, before_step: float = math.inf
) -> tuple[Floats, Floats, Floats]:
    """Steps, times and values. Of two readings for a step, the later file's wins, then the later line's."""
    if len(tables) == 1 and before_step == math.inf:
        # The usual case, which a large job meets thousands of times at each update.
        (table,), data = tables, tables[0].data
        steps, end = data[STEP], data.shape[1]
        start = int(steps.searchsorted(from_step))
        if start < end:
            return steps[start:], table.times(start, end), table.values(name, start, end)
    spans = []
    for table in tables:
        start = table.first_row_from(from_step)
        end = len(table) if before_step == math.inf else table.first_row_from(before_step)
        if start < end:
            spans.append((table, start, end))
    if not spans:
        return EMPTY_CURVE.step, EMPTY_CURVE.time, EMPTY_CURVE.mean
    if len(spans) == 1:
        table, start, end = spans[0]
        return table.data[STEP, start:end], table.times(start, end), table.values(name, start, end)
    block = np.concatenate([table.series(name, start, end) for table, start, end in spans], axis=1)
    if not (block[STEP, 1:] > block[STEP, :-1]).all():
        paths = list(dict.fromkeys(table.path for table, _, _ in spans))
        files = np.repeat([paths.index(table.path) for table, _, _ in spans], [b - a for _, a, b in spans])
        block = last_for_each_step(block[:, np.lexsort((block[LINE], files))])
    return block[STEP], block[TIME], block[FIRST_VALUE]


def merged(curves: list[Curve]) -> Floats:
    """The columns of the curve that these make together."""
    curves = [each for each in curves if len(each)]
    return np.array(curves[0].columns) if len(curves) == 1 else curve.pooled(curve.joined(curves))


def _across_ranks(
    steps: Floats, ranks: tuple[int, ...], times: tuple[Floats, ...], values: tuple[Floats, ...]
) -> Curve:
    """The highest rank comes first, and so is the one that is named in a tie."""
    if len(ranks) == 1:
        return curve.single(steps, times[0], values[0], ranks[0])
    earliest = np.array(times).min(axis=0) if len(steps) < LONG_STEPS else reduce(np.minimum, times)
    grid, numbers = np.array(values), np.array(ranks, dtype=np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        mean, low, high = grid.sum(axis=0) / len(ranks), grid.min(axis=0), grid.max(axis=0)
    low_rank = high_rank = np.full(len(steps), numbers[0])
    # Many readings, such as the learning rate, are the same on all ranks.
    if not (low == high).all():
        low_rank, high_rank = (
            np.where(np.isnan(edge), np.nan, numbers[(grid == edge).argmax(axis=0)]) for edge in (low, high)
        )
    count = np.full(len(steps), float(len(ranks)))
    return Curve(steps, earliest, mean, low, high, count, low_rank, high_rank)
