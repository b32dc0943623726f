"""Finds the tensors of a batch or an optimizer, and reads one-element tensors without waiting for the GPU."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

TOKEN_TYPES = (torch.int64, torch.int32)
# Of a list in a batch, so that looking into it costs the same for any size of batch.
SAMPLED_ENTRIES = 16
# Starts a tensor's copy to the host. Else the log's thread calls `.item()`, which can break a CUDA capture.
copiers: dict[str, Callable[[Tensor], object]] = {"cuda": lambda _: None}


def find(batch: Any) -> list[Tensor]:
    """The tensors in any nest of lists and mappings, with `input_ids` first."""
    if isinstance(batch, Tensor):
        return [] if batch.is_nested else [batch]
    is_list = isinstance(batch, (tuple, list))
    parts = (batch.get("input_ids"), *batch.values()) if not is_list and isinstance(batch, Mapping) else ()
    return [tensor for part in (batch[:SAMPLED_ENTRIES] if is_list else parts) for tensor in find(part)]


def parameters_of(owner: Any) -> Iterator[Tensor]:
    """Of an optimizer, a module or a framework's stand-in for either. Anything else has none."""
    groups = getattr(owner, "param_groups", None) or [{"params": getattr(owner, "parameters", list)()}]
    return (parameter for group in groups for parameter in group["params"])


def first_parameter(owner: Any) -> Tensor | None:
    return next(parameters_of(owner), None)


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


def for_log(value: Any) -> Any:
    """A snapshot as a number. For a GPU's it is a callable, which the log's thread calls."""
    return copiers.get(value.device.type, lambda t: t)(value) if isinstance(value, Tensor) else value
