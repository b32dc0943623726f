"""Collects the cells of many lines as bytes, and turns them into a few large `Readings` at once."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count

import numpy as np

from parsers import names
from parsers.events import FIRST_VALUE, LINE, Damaged, Event, Floats, Readings, Resumed
from parsers.text.line.columns import ValueColumn, demoted
from parsers.text.line.pairs import STAND_IN
from parsers.text.line.plans import LinePlan
from parsers.text.series.placeholder import PlaceholderFilter
from parsers.text.series.state import LogLine, ReaderState
from parsers.vocabulary import MAX_METRICS, Meaning

# One for each cell of a line. A cell whose meaning is None is left out.
Meanings = tuple[Meaning | None, ...]
# A rank, a step and a time.
RowStart = tuple[int | None, float, float]
# What a record may give several times: allocated and reserved, current and average.
_SHARED_MEANINGS = {names.VRAM_BYTES, *names.RATES}


class _RowBatch:
    """The rows of one rank that have the same columns."""

    def __init__(self, rank: int | None, meanings: Meanings, decimal_comma: bool) -> None:
        self.rank, self.meanings, self._comma = rank, meanings, b"." if decimal_comma else b""
        # Step, time and index in the chunk, for each row; and its cells.
        self.heads: list[float] = []
        self.cells: list[bytes] = []
        self.has_stand_in = False

    def to_array(self) -> Floats:
        text = b" ".join(self.cells)
        cells = text.replace(b",", self._comma).split() if b"," in text else self.cells
        heads = np.fromiter(self.heads, np.float64, len(self.heads)).reshape(-1, FIRST_VALUE)
        values = np.fromiter(map(float, cells), np.float64, len(cells)).reshape(len(heads), -1)
        for index, meaning in enumerate(self.meanings):
            if meaning:
                meaning.convert(values[:, index])
        return np.hstack((heads, values))


class RowBuffer:
    """The readings of the current chunk."""

    def __init__(self, state: ReaderState) -> None:
        self._state = state
        self.damaged = 0
        self._batches: list[_RowBatch] = []
        self._open: dict[object, _RowBatch] = {}
        # Once a line is marked as rank 0's, unmarked ones are too, which keeps both in the file's order.
        self._unmarked: int | None = None
        self._placeholders = PlaceholderFilter(state.learned)
        self._priorities: dict[str, int] = {}
        self._names: set[str] = set()
        self.too_many_metrics = False
        self.in_percent: set[str] = set()
        self._events: list[Event] = []
        self._taken_out: dict[float, dict[str, bytes]] = {}

    def add(self, plan: LinePlan, text: bytes, meanings: Meanings, row: RowStart) -> None:
        rank, step, time = row
        key = (rank, meanings, plan.layout.decimal_comma)
        batch = self._open.get(key) or self._new_batch(key, rank, meanings, plan)
        batch.heads += (step, time, self._state.index)
        batch.cells += plan.cells(text)

    def add_loss_line(self, line: LogLine, step: float) -> None:
        """Add a line of the loss series, less its evaluation loss. For speed, its layout finds its batch."""
        plan = line.plan
        if not (batch := self._open.get(key := (line.rank, plan.layout))):
            meanings = tuple(None if each is plan.eval_loss else each.meaning for each in plan.layout.columns)
            batch = self._new_batch(key, line.rank, meanings, plan)
        batch.heads += (step, line.time, self._state.index)
        batch.cells += plan.cells(line.text)

    def note_taken_out(self, metrics: dict[str, bytes]) -> None:
        """These metrics go wherever the stand-in of the current line goes."""
        self._taken_out[self._state.index] = metrics

    def begin_attempt(self) -> None:
        self._events += [*self._take_readings(), Resumed(self._state.line_number, self._state.resumes_at)]
        self._state.resumes_at = None

    def flush(self) -> list[Event]:
        events = [*self._events, *self._take_readings(), *([Damaged(self.damaged)] if self.damaged else [])]
        self._events, self.damaged, self._taken_out = [], 0, {}
        return events

    def _new_batch(self, key: object, rank: int | None, meanings: Meanings, plan: LinePlan) -> _RowBatch:
        if len(meanings) == 1 and meanings[0] and plan.layout.indented:
            meanings = (self._best_of_record(meanings[0], plan.layout.columns[0]),)
        kept = tuple(
            each if each and each.name != STAND_IN and self.has_room_for(each.name) else None
            for each in meanings
        )
        self.in_percent.update(each.name for each in kept if each and each.in_percent)
        if rank == 0 and self._unmarked is None:
            self._unmarked = 0
            self._open.clear()
        self._open[key] = _RowBatch(self._unmarked if rank is None else rank, kept, plan.layout.decimal_comma)
        self._open[key].has_stand_in = Meaning(STAND_IN) in meanings
        self._batches.append(self._open[key])
        return self._open[key]

    def _best_of_record(self, meaning: Meaning, column: ValueColumn) -> Meaning:
        """Of a record's lines with one meaning, the one with the highest priority keeps it."""
        if meaning.name not in _SHARED_MEANINGS:
            return meaning
        best = self._priorities.get(meaning.name, -1)
        if meaning.priority > best:
            self._priorities[meaning.name] = meaning.priority
            self._open.clear()
        return demoted(column).meaning if meaning.priority < best else meaning

    def has_room_for(self, name: str) -> bool:
        if len(self._names) < MAX_METRICS or name in self._names or name in names.ALL:
            self._names.add(name)
            return True
        self.too_many_metrics = True
        return False

    def _tables_of_taken_out(self) -> Iterator[tuple[int | None, Meanings, Floats]]:
        """One for each rank and metric."""
        by_rank: dict[int | None, list[float]] = defaultdict(list)
        for batch in self._batches:
            if batch.has_stand_in:
                by_rank[batch.rank] += batch.heads
        for rank, heads in by_rank.items():
            lines = [self._taken_out.get(index, {}) for index in heads[LINE::FIRST_VALUE]]
            numbers: dict[str, int] = defaultdict(count().__next__)
            metrics = np.fromiter(map(numbers.__getitem__, chain.from_iterable(lines)), np.int16)
            values = np.fromiter(map(float, chain.from_iterable(map(dict.values, lines))), np.float64)
            starts = np.reshape(heads, (-1, FIRST_VALUE)).repeat(list(map(len, lines)), axis=0)
            rows = np.column_stack((starts, values))[np.argsort(metrics, kind="stable")]
            for name, table in zip(numbers, np.split(rows, np.bincount(metrics).cumsum()), strict=False):
                yield rank, (Meaning(name),), table

    def _take_readings(self) -> list[Readings]:
        """The readings so far. Each name is in one event for each rank, in the order of the file."""
        batches = [(batch.rank, batch.meanings, batch.to_array()) for batch in self._batches]
        batches += self._tables_of_taken_out()
        tables = [table for _, _, table in batches]
        # By rank and name: the column in each table that has it.
        columns: dict[tuple[int | None, str], dict[int, int]] = defaultdict(dict)
        for table, (rank, meanings, _) in enumerate(batches):
            for column, meaning in enumerate(meanings, FIRST_VALUE):
                if meaning:
                    columns[rank, meaning.name][table] = column
        self._batches, self._open = [], {}
        together: dict[tuple[int | None, tuple[int, ...]], list[str]] = defaultdict(list)
        for (rank, name), by_table in columns.items():
            together[rank, tuple(by_table)].append(name)
        line_numbers, readings = self._state.line_numbers, []
        numbers = np.asarray(line_numbers) if not isinstance(line_numbers, range) else None
        for (rank, members), shared in sorted(together.items(), key=lambda each: each[0][0] is not None):
            parts = [
                tables[member][:, [*range(FIRST_VALUE), *(columns[rank, name][member] for name in shared)]]
                for member in members
            ]
            rows = np.concatenate(parts)
            if len(parts) > 1 or self._taken_out:
                rows = rows[np.argsort(rows[:, LINE], kind="stable")]
            indices = rows[:, LINE].astype(np.intp)
            rows[:, LINE] = indices + line_numbers[0] if numbers is None else numbers[indices]
            readings += self._placeholders.filter(Readings(rank, tuple(shared), np.ascontiguousarray(rows)))
        return readings
