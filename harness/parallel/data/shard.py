"""The three ways to give a rank its shard of one epoch.

A plain sampler becomes a DistributedSampler. Other batches are assigned round-robin. With --split-batch,
each batch is cut into slices.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from harness.errors import Refusal
from harness.observe.hooks import Loader
from harness.parallel.data import batches
from harness.samplers import has_plain_sampler, shuffles


class Shard:
    """Divides lists of indices, or the collated batches of a loader that has no such lists."""

    def __init__(self, loader: Loader, rank: int, size: int, split: bool, is_active: bool) -> None:
        self._rank, self._size, self.splits = rank, size, split
        self._drop_last, self._longest = loader.drop_last, 0
        # False gives every batch to every rank. It can turn true in the middle of the epoch.
        self.is_active = is_active
        # For each batch handed out, what its loss must be multiplied by for uneven slices to average rightly.
        self.weights: deque[float] = deque()

    def of(self, source: Iterator[Any], collated: bool) -> Iterator[Any]:
        for batch in source:
            weight = 1.0
            if self.is_active and self.splits:
                batch, weight = self._slice(batch, collated)
            elif self.is_active:
                group = [batch, *islice(source, self._size - 1)]
                if len(group) < self._size and self._drop_last:
                    return
                # A short last round repeats a batch, as DistributedSampler repeats samples.
                batch = group[self._rank % len(group)]
            self.weights.append(weight)
            yield batch

    def sampled(self, loader: Loader, seed: int, epoch: int) -> Iterator[list[int]]:
        """Each step has the rows that it has under DistributedSampler."""
        count, full = len(loader.sampler), loader.batch_size or 1  # type: ignore[arg-type]
        mine = BatchSampler(self._sampler(loader, self._rank, seed, epoch), full, loader.drop_last)
        if len(mine) == 0 < len(loader.batch_sampler):  # type: ignore[arg-type]
            raise Refusal(
                f"the data does not fill one batch of {full} on each of {self._size} ranks, and "
                "drop_last drops the rest. Use fewer ranks, a smaller batch, or --split-batch."
            )
        for step, rows in enumerate(mine):
            if not shuffles(loader):
                # Neighbours stay together. Every other row may be of one class, or one half of a pair.
                first = step * full * self._size + self._rank * len(rows)
                rows = [(first + i) % count for i in range(len(rows))]
            if len(rows) == 1 < full and count % full != 1:
                # BatchNorm refuses a single row. Each rank adds the next one's, which keeps the mean.
                rows.append([*self._sampler(loader, (self._rank + 1) % self._size, seed, epoch)][-1])
            yield rows

    def length(self, loader: Loader, whole: int) -> int:
        if self.splits or not self.is_active:
            return whole
        if has_plain_sampler(loader):
            return len(BatchSampler(self._sampler(loader, 0), loader.batch_size or 1, loader.drop_last))
        return whole // self._size if loader.drop_last else -(-whole // self._size)

    def _sampler(self, loader: Loader, rank: int, seed: int = 0, epoch: int = 0) -> DistributedSampler[int]:
        rows: Any = range(len(loader.sampler))  # type: ignore[arg-type]
        sampler = DistributedSampler[int](rows, self._size, rank, shuffles(loader), seed, loader.drop_last)
        sampler.set_epoch(epoch)
        return sampler

    def _slice(self, batch: Any, collated: bool) -> tuple[Any, float]:
        batch = batch if collated else list(batch)
        count = batches.rows(batch) if collated else len(batch)
        if not count:
            raise Refusal("--split-batch found no tensor to cut in the loader's batch. Leave it out.")
        # BatchNorm refuses a single row, so a short last batch goes to fewer ranks.
        self._longest = max(self._longest, count)
        ranks = min(self._size, max(1, count // 2) if self._longest >= 2 * self._size else count)
        # A rank with no rows must still run the step, so it repeats another's, with a weight of 0.
        start, stop = (-(-count * (self._rank % ranks + end) // ranks) for end in (0, 1))
        weight = (stop - start) * self._size / count if self._rank < ranks else 0.0
        return batches.cut(batch, count, slice(start, stop)) if collated else batch[start:stop], weight
