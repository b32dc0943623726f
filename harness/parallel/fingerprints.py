"""Reduces any nest of tensors, arrays and containers to a number that ranks can compare."""

import zlib
from itertools import islice
from typing import Any

import torch
from torch import Tensor

# A fingerprint reads this many elements of a tensor and this many entries of a container, so that it
# costs the same for any size of data set.
SAMPLED_ELEMENTS = 4096
SAMPLED_ENTRIES = 16
MAX_DEPTH = 4


def fingerprint(value: Any) -> int:
    """Equal in any process for equal data. It reads a sample, so unequal data can slip through."""
    return zlib.crc32(repr(_outline(value, MAX_DEPTH)).encode())


def sampled(tensor: Tensor) -> Tensor | None:
    """The elements that a fingerprint reads, still on their device."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return None
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // SAMPLED_ELEMENTS + 1]


def _outline(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, str | bytes | int | float | range):
        return value[:SAMPLED_ELEMENTS] if isinstance(value, str | bytes) else value
    if isinstance(value, Tensor):
        return None if (part := sampled(value)) is None else (tuple(value.shape), part.tolist())
    if type(value).__module__ == "numpy" and hasattr(value, "flat"):
        sample = value.flat[:: value.size // SAMPLED_ELEMENTS + 1]
        return value.shape, None if value.dtype.hasobject else sample.tolist()
    if depth == 0:
        return None
    if isinstance(value, tuple | list):
        sample = value[:: len(value) // SAMPLED_ENTRIES + 1]
        return len(value), [_outline(part, depth - 1) for part in sample]
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [_outline(part, depth - 1) for part in islice(fields.values(), 4 * SAMPLED_ENTRIES)]
