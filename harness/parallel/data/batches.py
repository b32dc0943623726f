"""Measures and cuts a batch, which may be any nest of tensors, lists and mappings."""

import copy
from collections.abc import MutableMapping
from typing import Any

from harness import tensors


def rows(batch: Any) -> int | None:
    return next((tensor.shape[0] for tensor in tensors.find(batch) if tensor.dim()), None)


def cut(batch: Any, size: int, part: slice) -> Any:
    """These rows of a collated batch of `size` rows."""
    if getattr(batch, "ndim", 0):
        return batch[part] if len(batch) == size else batch
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        batch.update({key: cut(value, size, part) for key, value in batch.items()})
        return batch
    if not isinstance(batch, tuple | list):
        return batch
    if len(batch) == size and not any(rows(field) == size for field in batch):
        return batch[part]
    fields = [cut(field, size, part) for field in batch]
    return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)
