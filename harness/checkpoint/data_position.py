"""Saves how far each training loader has come, and skips to there after a restart.

Stored checkpoints hold the keys of `state_dict`, so they stay as they are.
"""

import weakref
from collections.abc import Iterator
from itertools import islice, repeat, starmap
from typing import Any

import torch

from harness import rng
from harness.context import RankContext
from harness.observe.hooks import BatchSize, Epoch, Loader, Plugin, StartIterator

# The loader's description, the number of batches given out, and the random state at the epoch's start.
Position = dict[str, Any]


class DataPosition(Plugin):
    """Follows the epochs that begin after `harness.resume` has been called."""

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self.positions: weakref.WeakKeyDictionary[Epoch, Position] = weakref.WeakKeyDictionary()
        # The number of training epochs begun, in all attempts.
        self.epochs_begun = 0
        self._counted: weakref.WeakSet[Epoch] = weakref.WeakSet()
        # From the checkpoint, until the first step: each position, and the epoch that has taken it up.
        self._saved: list[Position] = []
        self._taken_by: dict[int, Epoch] = {}

    def state_dict(self) -> dict[str, Any]:
        live = (e for e in self._context.loop.loaders.current if e.is_open and e in self.positions)
        return {"places": [self.positions[e] | {"order": e.order} for e in live], "begun": self.epochs_begun}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self.epochs_begun = state["places"], state["begun"]

    def wrap_loader(self, loader: Loader, epoch: Epoch, start: StartIterator) -> Iterator[Any]:
        description = _describe(loader)
        saved = self._find_saved(description) if torch.is_grad_enabled() else None
        position: Position
        if saved is None:
            origin = rng.LoaderState.of(loader)
            random, source = [*origin.shared.values()], start()
            position = {"loader": description, "handed": 0, "random": random, "own": origin.own}
        else:
            position, source = dict(saved), self._resume(loader, epoch, start, saved)
        self.positions[epoch] = position

        def fetch() -> Any:
            try:
                batch = next(source)
            except StopIteration:
                self._saved = [other for other in self._saved if other is not saved]
                raise
            position["handed"] += 1
            return batch

        # Unlike a generator, this goes on after an error that the script catches.
        return starmap(fetch, repeat(()))

    def after_step_record(self, samples: int | None, batches: list[BatchSize]) -> None:
        self._saved, self._taken_by = [], {}
        for epoch in self._context.loop.loaders.current[-1:]:
            if epoch.trains and epoch not in self._counted:
                self._counted.add(epoch)
                self.epochs_begun += 1

    def _find_saved(self, description: str) -> Position | None:
        """One that `next(iter(loader))` took up before the loop is free again."""
        free = (p for p in self._saved if id(p) not in self._taken_by or not self._taken_by[id(p)].is_open)
        return next((position for position in free if position["loader"] == description), None)

    def _resume(self, loader: Loader, epoch: Epoch, start: StartIterator, saved: Position) -> Iterator[Any]:
        """The skipped batches are really loaded, since the workers' random numbers depend on them."""
        self._taken_by[id(saved)] = epoch
        self._counted.add(epoch)
        epoch.order, epoch.has_backward, epoch.trains = list(saved["order"]), True, True
        origin = rng.LoaderState(dict(zip(rng.GENERATORS, saved["random"], strict=False)), saved["own"])
        with origin.replayed(loader):
            source = start()
            for _ in islice(source, saved["handed"]):
                self._context.recorder.progress.work += 1
        return source


def _describe(loader: Loader) -> str:
    """Tells a loader from the script's others after a restart, even if lines have moved."""
    try:
        size = len(loader.dataset)  # type: ignore[arg-type]
    except Exception:  # A stream has no length, and may say so with any exception.
        size = None
    return f"{type(loader.dataset).__name__} {size} {type(loader.sampler).__name__} {loader.batch_size}"
