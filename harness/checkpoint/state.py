"""What `harness.resume` is told by the script, and what it returns."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Policy(NamedTuple):
    """Where checkpoints go, after how many steps, and how many stay."""

    folder: Path
    every: int | None
    keep: int


class State:
    """Where the loop stands: at its beginning in a new run, and at the last checkpoint after a restart."""

    def __init__(self, extra: dict[str, Any]) -> None:
        # The script's own values, saved and restored for each rank.
        self.extra = extra
        # The epoch and the optimizer steps done, as they were when `resume` returned.
        self.epoch = 0
        self.step = 0
        # What `epochs` and `steps` last gave, or are to give first.
        self._loops: dict[str, int] = {}
        self._between_steps: Callable[[], None] = lambda: None

    def epochs(self, total: int) -> Iterator[int]:
        """`range(total)`, from the epoch that was under way."""
        for epoch in range(self.epoch, total):
            self._loops["epoch"] = epoch
            yield epoch

    def steps(self, total: int) -> Iterator[int]:
        """`range(total)`, from the first iteration not done. For a loop that is not over a DataLoader."""
        for turn in range(self._loops.get("turn", 0), total):
            self._loops["turn"] = turn
            self._between_steps()
            yield turn
        self._loops["turn"] = 0
