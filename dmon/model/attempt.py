"""One attempt of a run: the time from a start or restart of its ranks to their end."""

import copy
import math
from collections import defaultdict
from typing import TypeAlias

import numpy as np

from dmon.model import curve, pooling
from dmon.model.curve import EMPTY_CURVE, Curve, Summary
from dmon.model.reading.columns import Columns
from dmon.model.reading.rank_process import RankProcess
from dmon.model.reading.table import Derived, Metric, Table
from parsers import names
from parsers.events import LINE, STEP, TIME, Exit, Floats

# For each metric, each rank's tables.
TablesByName: TypeAlias = dict[Metric, dict[int, list[Table]]]
# The file, the line and the value of one reading.
Source: TypeAlias = tuple[str, int | None, float]
# So many of a rank's NaNs can still be traced to it once its rows have been pooled.
POOLED_NANS = 16
# About what the alerts and the charts work with, for each step.
DRAWING_BYTES = 200


class Attempt:
    """The ranks' processes and tables, and curves over all ranks that are updated only where they changed."""

    def __init__(self, number: int) -> None:
        self.number = number
        # Its number in its own job's files. Negative if only another source has it.
        self.own_number = number
        self.procs: dict[int, RankProcess] = {}
        # What the launcher saw of each rank's end, and the file that says so.
        self.exits: dict[int, tuple[Exit, str]] = {}
        self.tables: dict[int, list[Table]] = {}
        # The step from which it voids earlier attempts' readings, where its files state one.
        self.purge_step = math.inf
        # Each rank's loss over the rows that `pool_old_rows` has taken from its tables.
        self.reduced_loss: dict[int, Summary] = {}
        # The lowest step whose readings have changed since the alerts were last judged.
        self.unjudged_from = -math.inf
        # Old steps have been dropped, so the alerts that were raised before this one cannot be judged again.
        self.judged_until = -math.inf
        # The same object in each copy that `renumbered` makes.
        self.identity = object()
        # Those of its own files, and those that take their place in a joined run.
        self.own_tables: TablesByName = {}
        self.merged_tables: TablesByName = {}
        self._tables_by_name: TablesByName = {}
        self._pools: dict[Metric, Columns] = {}
        self._stale_from: dict[Metric, float] = {}
        self._reduced: dict[Metric, Columns] = {}
        # Among each rank's pooled rows, the first NaN loss of each stretch, by its step, as `source_of` gives
        # it. From the step `_nans_kept_until` on, some rank's are missing.
        self._pooled_nans: defaultdict[int, dict[float, Source]] = defaultdict(dict)
        self._nans_kept_until = math.inf

    def index(self, tables: list[Table], printed: list[Table]) -> None:
        """Take this attempt's tables from the run's. `printed` ones add metrics, but are not progress."""
        by_name: defaultdict[Metric, dict[int, list[Table]]] = defaultdict(dict)
        for table in (table for table in tables if table.attempt == self.number):
            for name in table.column_of:
                by_name[name].setdefault(table.rank, []).append(table)
        for table in (table for table in printed if table.attempt == self.number):
            for name in table.names:
                by_name[name].setdefault(table.rank, []).append(table)
                self._stale_from[name] = -math.inf
        self.own_tables = dict(by_name)
        self.use_merged(self.merged_tables)

    def use_merged(self, tables: TablesByName) -> None:
        """Use these for their metrics, in place of those that were merged before."""
        before, self.merged_tables = self.merged_tables, tables
        for name in before.keys() | tables.keys() if tables is not before else ():
            old, new = ([t for own in each.get(name, {}).values() for t in own] for each in (before, tables))
            changes = map(_first_change, old, new) if len(old) == len(new) else [-math.inf]
            self.changed_from(min(changes, default=math.inf))
        self._tables_by_name = self.own_tables | tables
        self.tables = self.tables_by_rank(Derived.STEP)

    def renumbered(self, number: int) -> "Attempt":
        """The same readings, as an attempt of a longer run."""
        same = copy.copy(self)
        same.number, same.unjudged_from, same._pools, same._stale_from = number, -math.inf, {}, {}
        return same

    def changed_from(self, step: float) -> None:
        self.unjudged_from = min(step, self.unjudged_from)
        for name in self._pools:
            self._stale_from[name] = min(step, self._stale_from.get(name, step))

    @property
    def names(self) -> list[Metric]:
        return list(self._tables_by_name)

    @property
    def is_pooled(self) -> bool:
        """Whether old rows have been freed for their minimum, mean and maximum over the ranks."""
        return bool(self._reduced)

    @property
    def curve_bytes(self) -> int:
        """What its curves take, once all are drawn."""
        if len(self.tables) < 2:
            rows = max((len(table) for own in self.tables.values() for table in own), default=0)
            return sum(pool.data.nbytes for pool in self._pools.values()) + rows * DRAWING_BYTES
        rows_of = {
            name: sum(map(len, next(iter(own.values())))) for name, own in self._tables_by_name.items()
        }
        pooled = sum(map(len, self._reduced.values()))
        steps = rows_of[Derived.STEP] + len(self._reduced.get(Derived.STEP, ()))
        return (sum(rows_of.values()) + 2 * pooled) * curve.WIDTH * 8 + steps * DRAWING_BYTES

    @property
    def began(self) -> float:
        """When its first rank started under the harness, on the run's clock. Infinite without the harness."""
        return min((proc.began for proc in self.procs.values()), default=math.inf)

    @property
    def progress(self) -> Curve:
        """Every step that has a reading, with its time."""
        return self.curve(Derived.STEP)

    def tables_by_rank(self, name: Metric) -> dict[int, list[Table]]:
        return self._tables_by_name.get(name, {})

    def curve(self, name: Metric) -> Curve:
        tables_by_rank = self.tables_by_rank(name)
        if not tables_by_rank:
            return EMPTY_CURVE
        if len(tables_by_rank) == 1 and name not in self._reduced:
            ((table, *others),) = tables_by_rank.values()
            if not others and not table.clock_offset:
                values = table.values(name, 0, len(table))
                return curve.single(table.data[STEP], table.data[TIME], values, table.rank)
        if name not in self._pools:
            self._pools[name], self._stale_from[name] = Columns(curve.WIDTH), -math.inf
        pool = self._pools[name]
        if (step := self._stale_from.pop(name, None)) is not None:
            reduced = Curve(*self._reduced[name].data) if name in self._reduced else EMPTY_CURVE
            row = int(pool.data[STEP].searchsorted(step))
            for first, end in pooling.step_ranges(tables_by_rank, step):
                parts = [reduced.between(first, end), *pooling.of_ranks(tables_by_rank, name, first, end)]
                pool.replace_from(row, pooling.merged(parts))
                row = len(pool)
        return Curve(*pool.data)

    def rank_curve(self, rank: int, name: Metric) -> Curve:
        if not (tables := self.tables_by_rank(name).get(rank)):
            return EMPTY_CURVE
        return curve.single(*pooling.of_rank(tables, name), rank)

    def source_of(self, rank: int, name: Metric, step: float) -> Source | None:
        for table in reversed(self.tables_by_rank(name).get(rank, [])):
            row = table.first_row_from(step)
            if row < len(table) and table.data[STEP, row] == step:
                line = table.data[LINE, row]
                value = float(table.values(name, row, row + 1)[0])
                return table.path, None if math.isnan(line) else int(line), value
        is_kept = name == names.LOSS and step < self._nans_kept_until
        return self._pooled_nans.get(rank, {}).get(step) if is_kept else None

    def pool_old_rows(self, ranks: list[int], keep_rows: int) -> None:
        """Free all but the newest rows of these ranks, and keep only their minimum, mean and maximum."""
        cuts = {}
        for rank in ranks:
            longest = max(self.tables[rank], key=len)
            if len(longest) > keep_rows:
                cuts[rank] = float(longest.data[STEP, -keep_rows])
        for name, tables_by_rank in self._tables_by_name.items():
            old = {
                rank: curve.single(*pooling.of_rank(own, name, before_step=cut), rank)
                for rank, cut in cuts.items()
                if (own := [table for table in tables_by_rank.get(rank, []) if table in self.tables[rank]])
            }
            if parts := [each for each in old.values() if len(each)]:
                reduced = self._reduced.setdefault(name, Columns(curve.WIDTH))
                row = int(reduced.data[STEP].searchsorted(min(each.step[0] for each in parts)))
                reduced.replace_from(row, pooling.merged([Curve(*reduced.data[:, row:]), *parts]))
            if name == names.LOSS:
                for rank, losses in old.items():
                    self._keep_nans(rank, losses)
                    if summary := Summary.of(losses.mean):
                        before = self.reduced_loss.get(rank)
                        self.reduced_loss[rank] = before.followed_by(summary) if before else summary
        for rank, cut in cuts.items():
            for table in self.tables[rank]:
                table.keep(table.data[:, table.first_row_from(cut) :])

    def _keep_nans(self, rank: int, losses: Curve) -> None:
        is_nan = ~np.isfinite(losses.mean)
        for step in losses.step[is_nan & np.diff(is_nan, prepend=False)].tolist() if is_nan.any() else ():
            if len(self._pooled_nans[rank]) >= POOLED_NANS:
                self._nans_kept_until = min(step, self._nans_kept_until)
            elif source := self.source_of(rank, names.LOSS, step):
                self._pooled_nans[rank][step] = source

    def stores_of(self, metrics: set[Metric]) -> list[Columns]:
        """The tables of its own files and the pooled rows that hold any of these."""
        tables = {table: None for name in metrics for own in self.own_tables[name].values() for table in own}
        return [*tables, *(self._reduced[name] for name in metrics if name in self._reduced)]

    def drop_steps(self, metrics: set[Metric], steps: Floats, judged_until: float) -> None:
        """Drop these metrics' readings at these steps."""
        for store in self.stores_of(metrics):
            if (is_dropped := np.isin(store.data[STEP], steps)).any():
                store.keep(store.data[:, ~is_dropped])
        if progress := self._reduced.get(Derived.STEP):
            held = [each.data[STEP] for name, each in self._reduced.items() if name is not Derived.STEP]
            progress.keep(progress.data[:, np.isin(progress.data[STEP], np.concatenate([[], *held]))])
        self.judged_until = max(judged_until, self.judged_until)
        self._pools.clear()
        self._stale_from.clear()


def _first_change(old: Table, new: Table) -> float:
    """The lowest step at which two tables differ."""
    if old is new or old.names != new.names:
        return math.inf if old is new else -math.inf
    rows = min(len(old), len(new))
    ours, theirs = old.data[:, :rows], new.data[:, :rows]
    differs = ((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))).any(axis=0)
    row = int(differs.argmax()) if differs.any() else rows
    return min((float(each.data[STEP, row]) for each in (old, new) if row < len(each)), default=math.inf)
