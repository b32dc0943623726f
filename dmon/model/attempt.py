"""One attempt of a run: its ranks' tables, and curves that are pooled only from where they changed."""

import math
from collections import defaultdict

from dmon.model import curve, pooling
from dmon.model.curve import Curve, Summary
from dmon.reading.columns import Columns
from dmon.reading.life import Life
from dmon.reading.table import ANY_READING, Table
from parsers import names
from parsers.events import LINE, STEP, TIME, Exit


class Attempt:
    def __init__(self, number: int) -> None:
        self.number = number
        self.lives: dict[int, Life] = {}
        # What the launcher saw of each rank's end, and the file that says so.
        self.exits: dict[int, tuple[Exit, str]] = {}
        self.tables: dict[int, list[Table]] = {}
        # Each rank's loss over the rows that `reduce` has taken from its tables.
        self.reduced_loss: dict[int, Summary] = {}
        # The lowest step whose readings have changed since the alerts were last judged.
        self.unjudged_from = -math.inf
        self._holders: dict[str, dict[int, list[Table]]] = {}
        self._pools: dict[str, Columns] = {}
        self._stale_from: dict[str, float] = {}
        self._reduced: dict[str, Columns] = {}

    def index(self, tables: list[Table], printed: list[Table]) -> None:
        """`printed` tables only add metrics: their steps do not count as the run's progress."""
        holders: defaultdict[str, defaultdict[int, list[Table]]] = defaultdict(lambda: defaultdict(list))
        for table in tables:
            for name in table.column_of:
                holders[name][table.rank].append(table)
        for table in printed:
            for name in table.names:
                holders[name][table.rank].append(table)
                self._stale_from[name] = -math.inf
        self._holders = {name: dict(ranks) for name, ranks in holders.items()}
        self.tables = self._holders.get(ANY_READING, {})

    def changed_from(self, step: float) -> None:
        self.unjudged_from = min(step, self.unjudged_from)
        for name in self._pools:
            self._stale_from[name] = min(step, self._stale_from.get(name, step))

    @property
    def names(self) -> list[str]:
        return list(self._holders)

    def holders(self, name: str) -> dict[int, list[Table]]:
        return self._holders.get(name, {})

    def curve(self, name: str) -> Curve:
        holders = self.holders(name)
        if not holders:
            return curve.EMPTY
        if len(holders) == 1 and name not in self._reduced:
            ((table, *others),) = holders.values()
            if not others and not table.clock_offset:
                values = table.values(name, 0, len(table))
                return curve.single(table.data[STEP], table.data[TIME], values, table.rank)
        if name not in self._pools:
            self._pools[name], self._stale_from[name] = Columns(curve.WIDTH), -math.inf
        pool = self._pools[name]
        if (step := self._stale_from.pop(name, None)) is not None:
            reduced = Curve(*self._reduced[name].data) if name in self._reduced else curve.EMPTY
            row = int(pool.data[STEP].searchsorted(step))
            for first, end in pooling.pieces(holders, step):
                parts = [reduced.between(first, end), *pooling.of_ranks(holders, name, first, end)]
                pool.replace_from(row, pooling.as_one(parts))
                row = len(pool)
        return Curve(*pool.data)

    def rank_curve(self, rank: int, name: str) -> Curve:
        if not (tables := self.holders(name).get(rank)):
            return curve.EMPTY
        return curve.single(*pooling.of_rank(tables, name), rank)

    def source_of(self, rank: int, name: str, step: float) -> tuple[str, int | None, float] | None:
        """The file, the line and the value of one reading."""
        for table in reversed(self.holders(name).get(rank, [])):
            row = table.first_row_from(step)
            if row < len(table) and table.data[STEP, row] == step:
                line = table.data[LINE, row]
                value = float(table.values(name, row, row + 1)[0])
                return table.path, None if math.isnan(line) else int(line), value
        return None

    def reduce(self, ranks: list[int], keep_rows: int) -> None:
        """Pool all but the newest rows of these ranks for good, and free them."""
        cuts = {}
        for rank in ranks:
            longest = max(self.tables[rank], key=len)
            if len(longest) > keep_rows:
                cuts[rank] = float(longest.data[STEP, -keep_rows])
        for name, holders in self._holders.items():
            old = {
                rank: curve.single(*pooling.of_rank(own, name, before_step=cut), rank)
                for rank, cut in cuts.items()
                if (own := [table for table in holders.get(rank, []) if table in self.tables[rank]])
            }
            if parts := [each for each in old.values() if len(each)]:
                reduced = self._reduced.setdefault(name, Columns(curve.WIDTH))
                row = int(reduced.data[STEP].searchsorted(min(each.step[0] for each in parts)))
                reduced.replace_from(row, pooling.as_one([Curve(*reduced.data[:, row:]), *parts]))
            if name == names.LOSS:
                for rank, losses in old.items():
                    if summary := Summary.of(losses.mean):
                        before = self.reduced_loss.get(rank)
                        self.reduced_loss[rank] = before.then(summary) if before else summary
        for rank, cut in cuts.items():
            for table in self.tables[rank]:
                table.keep(table.data[:, table.first_row_from(cut) :])
