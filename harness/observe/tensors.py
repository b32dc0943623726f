"""Finds the tensors in a batch, and reads one-element tensors without waiting for the GPU."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

TOKEN_TYPES = (torch.int64, torch.int32)
# Of a list in a batch, so that looking into it costs the same for any size of batch.
SAMPLED_ENTRIES = 16


def find(batch: Any) -> list[Tensor]:
    """The tensors in any nest of lists and mappings, with `input_ids` first."""
    if isinstance(batch, Tensor):
        return [] if batch.is_nested else [batch]
    found: list[Tensor] = []
    if isinstance(batch, (tuple, list)):
        for part in batch[:SAMPLED_ENTRIES]:
            found += find(part)
    elif isinstance(batch, Mapping):
        for part in (batch.get("input_ids"), *batch.values()):
            found += find(part)
    return found


def holds_tokens(tensor: Tensor) -> bool:
    return tensor.dtype in TOKEN_TYPES and tensor.ndim >= 2


def snapshot(tensor: Any) -> Tensor | float:
    """A one-element tensor as it is now, since the script may change it in place."""
    if type(tensor) is Tensor and tensor.is_cpu:
        return tensor.item()
    tensor = tensor.detach()
    # A DTensor gives this rank's part, because completing it would be a collective.
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.item() if tensor.is_cpu else tensor.reshape(()).to(torch.float32, copy=True)  # type: ignore[no-any-return,unused-ignore]


def lazy_sum(values: list[Any], factor: float = 1.0) -> float | Callable[[], float]:
    """The sum of snapshots, times a factor. A GPU's is read later, on the log's thread."""
    if not isinstance(values[0], Tensor):
        return sum(values) * factor
    value = sum(values[1:], values[0])
    if not value.is_cuda:
        return lambda: value.item() * factor
    # `.item()` on the log's thread would queue behind the kernels of later steps.
    copy = value.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(value.device).record_event()

    def read() -> float:
        arrived.synchronize()
        return float(copy.item()) * factor

    return read
