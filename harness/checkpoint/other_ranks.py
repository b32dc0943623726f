"""Carries a position in an epoch over to another number of ranks.

Ranks take one order of the data strided, so the samples trained on are its first ones, however many ranks
took them. One rank shuffles by RandomSampler and several by DistributedSampler, each a seeded `randperm`.
"""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from harness import rng
from harness.context import RankContext
from harness.observe.hooks import Loader
from harness.observe.loader import own_sampler
from harness.samplers import has_plain_sampler, shuffles


def shares(context: RankContext, loader: Loader) -> int:
    """How many different batches the ranks take from this loader at a time."""
    if sampler := own_sampler(loader):
        return int(sampler.num_replicas)
    return context.config.rank.world_size if context.is_parallel() and not context.config.split_batch else 1


def batches_to_skip(loader: Loader, samples_done: int, samples_at_a_time: int) -> int:
    """Rounded down, which repeats a few samples and leaves none out. An epoch that was over stays so."""
    whole, rest = divmod(samples_done, samples_at_a_time)
    try:
        return whole + (rest > 0 and samples_done >= len(loader.dataset))  # type: ignore[arg-type]
    except Exception:  # A stream has no length, and may say so with any exception.
        return whole


def order_of_one_rank(loader: Loader, random: rng.States) -> list[int]:
    """The DistributedSampler's seed and epoch that shuffle as RandomSampler did from this state."""
    if not _shuffles_plainly(loader) or loader.generator is not None or loader.persistent_workers:
        return []
    with rng.drawing_from(random):
        _workers_seed, seed = (torch.empty((), dtype=torch.int64, device="cpu").random_() for _ in range(2))
    return [int(seed), 0]


@contextmanager
def in_order_of_several(loader: Loader, order: list[int]) -> Iterator[None]:
    """An epoch of one rank that begins here is shuffled by that DistributedSampler's seed and epoch."""
    batches: Any = loader.batch_sampler
    if not (order and _shuffles_plainly(loader)):
        yield
        return
    assert isinstance(loader.dataset, Sized)
    batches.sampler = DistributedSampler(loader.dataset, 1, 0, seed=order[0])
    batches.sampler.set_epoch(order[1])
    try:
        yield
    finally:
        batches.sampler = loader.sampler


def _shuffles_plainly(loader: Loader) -> bool:
    return has_plain_sampler(loader) and shuffles(loader) and len(loader.sampler) == len(loader.dataset)  # type: ignore[arg-type]
