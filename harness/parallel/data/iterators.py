"""Starts torch's own iterator over a loader, so that it gives this rank's shard.

Uses torch's private `DataLoader._index_sampler`, from which an iterator takes its lists of indices.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from harness.observe.hooks import Loader, StartIterator
from harness.parallel.data.shard import Shard
from harness.parallel.seeds import Seeds, SharedRandom
from harness.patching import Function
from harness.samplers import shuffles

_whole_indices: Function = DataLoader._index_sampler.fget  # type: ignore[attr-defined]
_stand_ins: "weakref.WeakKeyDictionary[Loader, IndexSampler]" = weakref.WeakKeyDictionary()


class IndexSampler:
    """Stands in for a loader's index sampler. Persistent workers keep it from one epoch to the next."""

    def __init__(self, whole: Collection[Any]) -> None:
        self._whole = whole
        self.make: Callable[[], Iterator[Any]] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.make is None:
            return iter(self._whole)
        # An iterator with workers asks twice and uses only the second, so nothing may happen yet.
        return chain.from_iterable(make() for make in [self.make])

    def __len__(self) -> int:
        return len(self._whole)


def install() -> None:
    getter = property(lambda loader: _stand_ins[loader] if loader in _stand_ins else _whole_indices(loader))
    DataLoader._index_sampler = getter  # type: ignore[assignment,method-assign]


def lacks_indices(loader: Loader, split: bool) -> bool:
    """Whether only its finished batches can be shared out."""
    return isinstance(loader.dataset, IterableDataset) or (split and loader.batch_sampler is None)


def open_shard(
    loader: Loader, shard: Shard, order: list[int], start: StartIterator, seeds: Seeds, may_share: Function
) -> Iterator[Any]:
    """`order` is a DistributedSampler's seed and epoch. `may_share` judges the first of any other batches."""
    whole, is_collated = _whole_indices(loader), lacks_indices(loader, shard.splits)
    # Until training begins, the ranks draw the same random numbers by themselves.
    is_random = seeds.has_begun and not order and (is_collated or shuffles(loader))
    shared = SharedRandom(seeds.rank0_states()) if is_random and is_collated else None

    def batches(source: Iterator[Any], shared: SharedRandom | None) -> Iterator[Any]:
        drawn = shared.iterate(source) if shared else source
        first = list(islice(drawn, 1))
        if shared and not may_share(first):
            shard.is_active, drawn = False, source
        yield from shard.of(chain(first, drawn), is_collated)

    def indices() -> Iterator[Any]:
        if order:
            return shard.sampled(loader, *order)
        shared = SharedRandom(seeds.rank0_states()) if is_random else None
        return batches(shared.run(iter, whole) if shared else iter(whole), shared)

    if is_collated:
        return batches(shared.run(start) if shared else start(), shared)
    stand_in, scripts_own = _stand_ins.setdefault(loader, IndexSampler(whole)), loader.worker_init_fn
    stand_in.make = indices
    if shard.is_active:
        loader.worker_init_fn = seeds.for_workers(scripts_own)
    try:
        return start()
    finally:
        stand_in.make, loader.worker_init_fn = None, scripts_own
