"""Saves how far each training loader has come, and skips to there after a restart.

Stored checkpoints hold the keys of `state_dict`, so they stay as they are.
"""

import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice, repeat, starmap
from typing import Any

import torch

from harness import rng
from harness.checkpoint import other_ranks, streams
from harness.context import RankContext
from harness.observe.hooks import BatchSize, Epoch, Loader, Plugin, StartIterator

# The loader's description, the number of batches given out, the samples that all ranks take at a time, and
# the random state at the epoch's start.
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
        # After a changed number of ranks: the positions of each rank that saved.
        self._of_old_ranks: list[list[Position]] = []

    def state_dict(self) -> dict[str, Any]:
        live = (e for e in self._context.loop.loaders.current if e.is_open and e in self.positions)
        return {"places": [self.positions[e] | {"order": e.order} for e in live], "begun": self.epochs_begun}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self.epochs_begun = state["places"], state["begun"]

    def load_from_other_ranks(self, states: list[dict[str, Any] | None]) -> None:
        """All ranks go on from rank 0's positions."""
        if states[0]:
            self.load_state_dict(states[0])
            self._of_old_ranks = [state["places"] for state in states if state]

    def wrap_loader(self, loader: Loader, epoch: Epoch, start: StartIterator) -> Iterator[Any]:
        description = _describe(loader)
        saved = self._find_saved(description) if torch.is_grad_enabled() else None
        position: Position
        if saved is None:
            origin = rng.LoaderState.of(loader)
            random, source = [*origin.shared.values()], start()
            position = {"loader": description, "handed": 0, "random": random, "own": origin.own}
            position["stride"] = self._stride(loader)
        else:
            self._taken_by[id(saved)] = epoch
            position = self._moved(loader, saved) if self._of_old_ranks else dict(saved)
            source = self._resume(loader, epoch, start, position)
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
        if self._of_old_ranks and self._saved and not self._taken_by:
            self._context.note("the training data is not what it was, so its epoch began again from the top.")
        self._saved, self._taken_by, self._of_old_ranks = [], {}, []
        for epoch in self._context.loop.loaders.current[-1:]:
            if epoch.trains and epoch not in self._counted:
                self._counted.add(epoch)
                self.epochs_begun += 1

    def _find_saved(self, description: str) -> Position | None:
        """One that `next(iter(loader))` took up before the loop is free again."""
        free = (p for p in self._saved if id(p) not in self._taken_by or not self._taken_by[id(p)].is_open)
        # On other ranks, a script may choose another sampler and batch size for the same data.
        words = 2 if self._of_old_ranks else None
        return next((p for p in free if p["loader"].split()[:words] == description.split()[:words]), None)

    def _stride(self, loader: Loader) -> int:
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
        return other_ranks.shares(self._context, loader) * batch_size

    def _moved(self, loader: Loader, saved: Position) -> Position:
        """The same place in the epoch, as this number of ranks counts it."""
        context, old_ranks, stride = self._context, len(self._of_old_ranks), self._stride(loader)
        # Release 0.1.0 did not save the stride, which grows with the ranks wherever they share out the data.
        is_shared = other_ranks.shares(context, loader) > 1 or bool(saved["order"])
        ranks = context.config.rank.world_size
        old_stride = saved.get("stride", max(stride * old_ranks // ranks, 1) if is_shared else stride)
        index = next(index for index, p in enumerate(self._of_old_ranks[0]) if p is saved)
        old_random = [_random_of(p) for places in self._of_old_ranks for p in places[index : index + 1]]
        own = rng.LoaderState.of(loader).own
        position = saved | {
            "loader": _describe(loader),
            "handed": other_ranks.batches_to_skip(loader, saved["handed"] * old_stride, stride),
            "stride": stride,
            "random": [*streams.for_new_ranks(context, old_random, rng.capture()).values()],
            "own": saved["own"] if len(saved["own"]) == len(own) else own,
        }
        if context.is_parallel() and not (saved["order"] or context.config.split_batch):
            position["order"] = other_ranks.order_of_one_rank(loader, _random_of(saved))
        return position

    def _resume(self, loader: Loader, epoch: Epoch, start: StartIterator, saved: Position) -> Iterator[Any]:
        """The skipped batches are really loaded, since the workers' random numbers depend on them."""
        self._counted.add(epoch)
        epoch.order, epoch.has_backward, epoch.trains = list(saved["order"]), True, True
        is_one_rank = self._context.config.rank.world_size == 1
        order = other_ranks.in_order_of_several(loader, epoch.order) if is_one_rank else nullcontext()
        with rng.LoaderState(_random_of(saved), saved["own"]).replayed(loader), order:
            source = start()
            for _ in islice(source, saved["handed"]):
                self._context.recorder.progress.work += 1
        return source


def _random_of(position: Position) -> rng.States:
    return dict(zip(rng.GENERATORS, position["random"], strict=False))


def _describe(loader: Loader) -> str:
    """Tells a loader from the script's others after a restart, even if lines have moved."""
    try:
        size = len(loader.dataset)  # type: ignore[arg-type]
    except Exception:  # A stream has no length, and may say so with any exception.
        size = None
    return f"{type(loader.dataset).__name__} {size} {type(loader.sampler).__name__} {loader.batch_size}"
