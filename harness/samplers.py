"""Tells which of torch's own samplers a DataLoader has."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler


def has_plain_sampler(loader: DataLoader[Any]) -> bool:
    """Whether it gives each row once, in order or shuffled, so that a DistributedSampler can stand in."""
    sampler: Any = loader.sampler
    if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
        return False
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def shuffles(loader: DataLoader[Any]) -> bool:
    return type(loader.sampler) is not SequentialSampler or loader.batch_size is None
