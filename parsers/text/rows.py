"""Collects the cells of many lines as bytes, and turns them into a few large `Readings` at once."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from parsers import names
from parsers.events import FIRST_VALUE, LINE, Event, Floats, Notice, Readings
from parsers.vocabulary import MAX_METRICS, TOO_MANY_METRICS, Meaning

_NEVER_LEFT_OUT = {value for key, value in vars(names).items() if key.isupper()}


class Batch:
    """The rows of one rank that have the same columns."""

    def __init__(self, rank: int | None, meanings: Sequence[Meaning | None], decimal_comma: bool) -> None:
        self.rank, self.meanings, self._decimal_comma = rank, meanings, decimal_comma
        # Step, time and position in the chunk, for each row; and its cells.
        self.heads: list[float] = []
        self.cells: list[bytes] = []

    def take(self) -> Floats:
        """The rows so far, with a value for every cell."""
        text = b" ".join(self.cells)
        cells = (
            text.replace(b",", b"." if self._decimal_comma else b"").split() if b"," in text else self.cells
        )
        rows = np.empty((len(self.heads) // FIRST_VALUE, FIRST_VALUE + len(self.meanings)))
        rows[:, :FIRST_VALUE] = np.reshape(self.heads, (-1, FIRST_VALUE))
        rows[:, FIRST_VALUE:] = np.fromiter(map(float, cells), np.float64, len(cells)).reshape(len(rows), -1)
        with np.errstate(all="ignore"):
            for index, meaning in enumerate(self.meanings, FIRST_VALUE):
                if meaning and meaning.scale != 1:
                    rows[:, index] *= meaning.scale
                if meaning and meaning.inverse:
                    rows[:, index] = 1 / rows[:, index]
        return rows


class Rows:
    """All that the lines of a chunk gave."""

    def __init__(self) -> None:
        # The caller picks the keys, and looks here before it calls `open`.
        self.batches: dict[object, Batch] = {}
        self._closed: list[Batch] = []
        # Once a line is marked as rank 0's, unmarked ones are too, which keeps both in the file's order.
        self._unmarked: int | None = None
        self._names: set[str] = set()
        self._notices: list[Event] = []
        self._full = False

    def open(
        self, key: object, rank: int | None, meanings: Sequence[Meaning | None], decimal_comma: bool
    ) -> Batch:
        """A new batch. A cell whose meaning is None is left out."""
        admitted = [meaning if meaning and self._admits(meaning.name) else None for meaning in meanings]
        if rank == 0 and self._unmarked is None:
            self._unmarked, self._closed = 0, list(self.batches.values())
            self.batches.clear()
        self.batches[key] = batch = Batch(self._unmarked if rank is None else rank, admitted, decimal_comma)
        return batch

    def _admits(self, name: str) -> bool:
        if len(self._names) < MAX_METRICS or name in self._names or name in _NEVER_LEFT_OUT:
            self._names.add(name)
            return True
        if not self._full:
            self._full = True
            self._notices.append(Notice(TOO_MANY_METRICS))
        return False

    def flush(self, line_numbers: Sequence[int]) -> list[Event]:
        """The readings so far. Each name is in one event for each rank, in the order of the file."""
        events, self._notices = self._notices, []
        tables: list[Floats] = []
        places: dict[tuple[int | None, str], dict[int, int]] = defaultdict(dict)
        for batch in [*self._closed, *self.batches.values()]:
            for column, meaning in enumerate(batch.meanings, FIRST_VALUE):
                if meaning:
                    places[batch.rank, meaning.name][len(tables)] = column
            tables.append(batch.take())
        self._closed = []
        self.batches.clear()
        together: dict[tuple[int | None, tuple[int, ...]], list[str]] = defaultdict(list)
        for (rank, name), columns in places.items():
            together[rank, tuple(columns)].append(name)
        numbers = np.asarray(line_numbers) if not isinstance(line_numbers, range) else None
        for (rank, members), shared in sorted(together.items(), key=lambda each: each[0][0] is not None):
            parts = [
                tables[member][:, [*range(FIRST_VALUE), *(places[rank, name][member] for name in shared)]]
                for member in members
            ]
            rows = np.concatenate(parts)
            if len(parts) > 1:
                rows = rows[np.argsort(rows[:, LINE], kind="stable")]
            positions = rows[:, LINE].astype(np.intp)
            rows[:, LINE] = positions + line_numbers[0] if numbers is None else numbers[positions]
            events.append(Readings(rank, tuple(shared), np.ascontiguousarray(rows)))
        return events
