"""The three ways to give a rank its shard of one epoch.

A plain sampler becomes a DistributedSampler. Other batches are assigned round-robin. With --split-batch,
each batch is cut into slices.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from harness.errors import Refusal
from harness.observe.hooks import Loader
from harness.parallel.data import batches


class Shard:
    """Divides lists of indices, or the collated batches of a loader that has no such lists."""

    def __init__(self, loader: Loader, rank: int, size: int, split: bool, is_active: bool) -> None:
        self._rank, self._size, self._split = rank, size, split
        self._drop_last = loader.drop_last
        # False gives every batch to every rank. It can turn true in the middle of the epoch.
        self.is_active = is_active
        # The other ranks' batches, kept until the epoch is seen to train, in case it never does.
        self.withheld: list[Any] | None = []
        # For each batch handed out, what its loss must be multiplied by for uneven slices to average rightly.
        self.weights: deque[float] = deque()

    def of(self, source: Iterator[Any], collated: bool) -> Iterator[Any]:
        for batch in source:
            others: list[Any] = []
            weight = 1.0
            if self.is_active and self._split:
                batch, others, weight = self._slice(batch, collated)
            elif self.is_active:
                others = [batch, *islice(source, self._size - 1)]
                if len(others) < self._size and self._drop_last:
                    self._withhold(others)
                    return
                # A short last round repeats a batch, as DistributedSampler repeats samples.
                batch = others.pop(self._rank % len(others))
            self._withhold(others)
            self.weights.append(weight)
            yield batch

    def sampled(self, loader: Loader, seed: int, epoch: int) -> Iterator[list[int]]:
        sampler = self._sampler(loader, seed)
        sampler.set_epoch(epoch)
        assert loader.batch_size is not None
        mine = BatchSampler(sampler, loader.batch_size, loader.drop_last)
        if len(mine) == 0 < len(loader.batch_sampler):  # type: ignore[arg-type]
            raise Refusal(
                f"the data does not fill one batch of {loader.batch_size} on each of {self._size} ranks, and "
                "drop_last drops the rest. Use fewer ranks, a smaller batch, or --split-batch."
            )
        served: set[int] = set()
        for indices in mine:
            if self.withheld is not None:
                served.update(indices)
            yield indices
        if self.withheld is not None:
            rest = [index for index in range(len(loader.sampler)) if index not in served]  # type: ignore[arg-type]
            self._withhold(list(BatchSampler(rest, loader.batch_size, loader.drop_last)))

    def length(self, loader: Loader, whole: int) -> int:
        if self._split or not self.is_active:
            return whole
        if has_plain_sampler(loader):
            return len(BatchSampler(self._sampler(loader, 0), loader.batch_size or 1, loader.drop_last))
        return whole // self._size if loader.drop_last else -(-whole // self._size)

    def _sampler(self, loader: Loader, seed: int) -> DistributedSampler[int]:
        indices: Any = range(len(loader.sampler))  # type: ignore[arg-type]
        return DistributedSampler(indices, self._size, self._rank, shuffles(loader), seed, loader.drop_last)

    def _withhold(self, others: list[Any]) -> None:
        if self.withheld is not None:
            self.withheld += others

    def _slice(self, batch: Any, collated: bool) -> tuple[Any, list[Any], float]:
        batch = batch if collated else list(batch)
        count = batches.rows(batch) if collated else len(batch)
        if not count:
            raise Refusal("--split-batch found no tensor to cut in the loader's batch. Leave it out.")
        edges = [-(-count * rank // self._size) for rank in range(self._size + 1)]
        parts = [slice(edges[rank], edges[rank + 1]) for rank in range(self._size)]
        mine = parts[self._rank]
        weight = (mine.stop - mine.start) * self._size / count
        # A rank with no row must still run the step, so it gets the first, with a weight of 0.
        mine = mine if weight else slice(0, 1)
        rest = [] if self.withheld is None else [p for p in parts if p.stop > p.start and p != mine]
        cut = [batches.cut(batch, count, part) if collated else batch[part] for part in (mine, *rest)]
        return cut[0], cut[1:], weight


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


def has_plain_sampler(loader: Loader) -> bool:
    sampler: Any = loader.sampler
    if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
        return False
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def shuffles(loader: Loader) -> bool:
    return type(loader.sampler) is not SequentialSampler or loader.batch_size is None
