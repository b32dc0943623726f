"""The growing array in which all readings are stored."""

import numpy as np

from parsers.events import Floats

GROWTH = 1.5


class Columns:
    """Columns of numbers with room to grow, so that appending costs what is appended."""

    __slots__ = ("_store", "data")

    def __init__(self, width: int) -> None:
        self._store: Floats = np.empty((width, 0))
        # What is filled, indexed by column and then by row.
        self.data: Floats = self._store

    def __len__(self) -> int:
        return int(self.data.shape[1])

    def append(self, block: Floats) -> None:
        self.replace_from(len(self), block)

    def replace_from(self, row: int, block: Floats) -> None:
        end = row + block.shape[1]
        if end > self._store.shape[1]:
            # A first block gets no spare room: most files are read once, whole.
            grown = np.empty((len(self._store), int(end * GROWTH) if row else end))
            grown[:, :row] = self._store[:, :row]
            self._store = grown
        self._store[:, row:end] = block
        self.data = self._store[:, :end]

    def keep(self, block: Floats) -> None:
        """Hold only this block, and give the rest of the memory back."""
        self._store = self.data = block.copy()
