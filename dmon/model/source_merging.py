"""Adds to an attempt what its job's other sources have logged, with each metric from one of them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dmon.discovery.joining.series import NO_READINGS, Series, equal_readings, place_by_values
from dmon.model import pooling
from dmon.model.attempt import Attempt, TablesByName
from dmon.model.printed_metrics import rates_of_counts
from dmon.model.reading.table import Derived, Metric, Table, last_for_each_step
from parsers import names
from parsers.events import FIRST_VALUE, STEP, TIME, Floats
from parsers.tensorboard.tags import meaning_of_tag


@dataclass(frozen=True)
class SourceMatch:
    """An attempt of another source, and those of its steps that belong to the attempt of the run."""

    attempt: Attempt
    first: float = -math.inf
    end: float = math.inf

    def series(self, name: Metric) -> Series:
        part = self.attempt.curve(name).between(self.first, self.end)
        return Series(part.step, part.time, part.mean)

    def path_of(self, name: Metric) -> str:
        return next(iter(self.attempt.tables_by_rank(name).values()))[-1].path


def own_series(attempt: Attempt, name: Metric) -> Series:
    """The lowest rank's, without what was merged into the attempt."""
    by_rank = attempt.own_tables.get(name)
    return Series(*pooling.of_rank(by_rank[min(by_rank)], name)) if by_rank else NO_READINGS


def merge_sources(attempt: Attempt, matches: list[SourceMatch], is_printed: bool, renumber: bool) -> bool:
    """The first source that has a metric gives it. Returns whether the attempt has taken their steps.

    With `renumber`, the attempt's own log has no steps. With `is_printed`, its values are rounded.
    """
    own = attempt.own_tables
    attempt.judged_until = max([attempt.judged_until, *(match.attempt.judged_until for match in matches)])
    ranks = list(own.get(Derived.STEP, {})) or [0]
    # One rank's readings can be completed. Several ranks', or an observer's, tell more than a copy does.
    is_alone, rank = len(ranks) == 1 and not attempt.procs, min(ranks)
    steps = next(filter(None, (_true_steps(attempt, match) for match in matches)), None) if renumber else None
    if not matches or (renumber and own and not (steps and is_alone)):
        attempt.use_merged({})
        return False
    clock = own_series(attempt, Derived.STEP) if is_alone else SourceMatch(attempt).series(Derived.STEP)
    if steps:
        clock = Series(_along(clock.steps, *steps).round(), clock.times, clock.values)
    timed = (each for match in matches if (each := match.series(Derived.STEP)).timed)
    new_clock = next(timed, None) if is_alone and not clock.timed else None
    clock = new_clock or clock
    tables = _placed(own, steps, new_clock) if steps or new_clock else {}
    spelled = {_spelling(name): name for name in reversed(list(own)) if isinstance(name, str)}
    spelled |= {name: name for name in own if name in names.ALL and isinstance(name, str)}
    taken = rates_of_counts(set(spelled))
    for match, name in _metrics_of(matches):
        if (key := _spelling(name)) in taken or not len(series := match.series(name)):
            continue
        taken.add(key)
        shown = spelled.get(key, name)
        table = _table(match.path_of(name), attempt.number, rank, shown, series, clock)
        if shown not in own:
            tables |= {each: {rank: [table]} for each in table.column_of if each is not Derived.STEP}
        elif is_alone and (both := _completed((tables.get(shown) or own[shown])[rank], table, bool(steps))):
            tables[shown] = {rank: both if is_printed else both[::-1]}
        else:
            continue
        if is_alone and (shown == names.LOSS or not own):
            progress = tables.get(Derived.STEP) or own.get(Derived.STEP, {})
            tables[Derived.STEP] = {rank: [table, *progress.get(rank, [])]}
    attempt.use_merged(tables)
    return steps is not None


def _metrics_of(matches: list[SourceMatch]) -> Iterator[tuple[SourceMatch, str]]:
    """The names with a meaning come first, so that none is taken by another spelling."""
    for match in matches:
        logged = (name for name in match.attempt.names if isinstance(name, str))
        yield from ((match, name) for name in sorted(logged, key=lambda name: name not in names.ALL))


@lru_cache(maxsize=1 << 14)
def _spelling(name: str) -> str:
    """The same for `train/epoch` and `epoch`, and for `eval/runtime` and `eval_runtime`."""
    meaning = None if name in names.ALL else meaning_of_tag(name)
    if meaning and meaning.name in (names.EVAL_LOSS, names.LR, names.GRAD_NORM):
        return meaning.name
    return re.sub(r"^(?:train(?:ing)?_)+", "", re.sub(r"\W+", "_", name.lower()))


def _true_steps(attempt: Attempt, match: SourceMatch) -> tuple[Floats, Floats] | None:
    """The numbers of the attempt's losses, and the steps at which the source has them."""
    own, other = own_series(attempt, names.LOSS), match.series(names.LOSS)
    if (start := place_by_values(own, other)) is None:
        return None
    count = min(len(own), len(other) - start)
    return own.steps[:count], other.steps[start : start + count]


def _along(at: Floats, known_at: Floats, known: Floats) -> Floats:
    """Interpolated, and beyond the ends continued at the mean slope."""
    span = known_at[-1] - known_at[0]
    slope = (known[-1] - known[0]) / span if span else 0.0
    values: Floats = np.interp(at, known_at, known) + (at - at.clip(known_at[0], known_at[-1])) * slope
    return values


def _placed(own: TablesByName, steps: tuple[Floats, Floats] | None, clock: Series | None) -> TablesByName:
    """Copies of the attempt's tables, with the true steps and with times."""
    copies = {}
    for table in {table for by_rank in own.values() for tables in by_rank.values() for table in tables}:
        block = table.data.copy()
        if steps and len(table):
            block[STEP] = _along(block[STEP], *steps).round().clip(0)
            block = last_for_each_step(block)
        if clock:
            block[TIME] = _along(block[STEP], clock.steps, clock.times)
        copies[table] = _filled(Table(table.path, table.attempt, table.rank, table.names), block)
    return {
        name: {rank: [copies[table] for table in tables] for rank, tables in by_rank.items()}
        for name, by_rank in own.items()
    }


def _table(path: str, attempt: int, rank: int, name: str, series: Series, clock: Series) -> Table:
    """On the attempt's clock, since a printed time is local and an event file's is not."""
    unknown = np.full(len(series), np.nan)
    times = _along(series.steps, clock.steps, clock.times) if clock.timed else unknown
    return _filled(
        Table(path, attempt, rank, (name,)), np.array([series.steps, times, unknown, series.values])
    )


def _filled(table: Table, block: Floats) -> Table:
    if block.size:
        table.add(block.T)
    return table


def _completed(own: list[Table], other: Table, has_guessed_steps: bool) -> list[Table] | None:
    """The tables of a metric that both have, in rising order of trust. None if the other is no copy."""
    (name,) = other.names
    if has_guessed_steps:
        later = (table.data[:, table.first_row_from(other.data[STEP, -1] + 1) :] for table in own)
        tails = (Table(table.path, table.attempt, table.rank, table.names) for table in own)
        return [*map(_filled, tails, later), other]
    ours, theirs = Series(*pooling.of_rank(own, name)), Series(*pooling.of_rank([other], name))
    equal = equal_readings(ours, theirs)
    # Where the two share no step, only the job's loss is known to be the same quantity.
    if equal is None or not (equal or name in (names.LOSS, names.EVAL_LOSS)):
        return None
    # The line of a printed NaN is evidence.
    kept = np.isfinite(other.data[FIRST_VALUE]) | ~np.isin(theirs.steps, ours.steps, assume_unique=True)
    return [*own, _filled(Table(other.path, other.attempt, other.rank, other.names), other.data[:, kept])]
