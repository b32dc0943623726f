"""Tells whether a rank holds only a shard of a model, an optimizer or a tensor, and by which means.

Goes by class names, so that no framework need be imported, and by FSDP1's two private attributes.
"""

from typing import Any

from torch import Tensor, nn, optim

from harness.tensors import parameters_of

DEEPSPEED = {"DeepSpeedEngine", "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"}
CLASSES = {"FullyShardedDataParallel", "FSDPModule", "ZeroRedundancyOptimizer", "DTensor", "ShardedTensor"}


def is_sharded(part: object) -> bool:
    return is_fsdp1(part) or any(_is_a(piece, CLASSES | DEEPSPEED) for piece in _pieces(part))


def is_fsdp1(part: object) -> bool:
    return any(
        _is_a(piece, {"FullyShardedDataParallel"})
        or hasattr(piece, "_is_flat_param")
        or hasattr(piece, "_fsdp_flattened")
        for piece in _pieces(part)
    )


def is_deepspeed(part: object) -> bool:
    """ZeRO-3 marks the parameters that it has partitioned."""
    return any(_is_a(piece, DEEPSPEED) or hasattr(piece, "ds_id") for piece in _pieces(part))


def is_zero_redundancy(part: object) -> bool:
    return _is_a(part, {"ZeroRedundancyOptimizer"})


def is_dtensor(tensor: object) -> bool:
    return _is_a(tensor, {"DTensor"})


def local_tensors(tensor: Any) -> list[Tensor]:
    """What this rank holds of it."""
    if _is_a(tensor, {"ShardedTensor"}):
        return [shard.tensor for shard in tensor.local_shards()]
    return [tensor.to_local() if is_dtensor(tensor) else tensor]


def _pieces(part: object) -> list[object]:
    if isinstance(part, nn.Module):
        return [*part.modules(), *part.parameters()]
    if isinstance(part, optim.Optimizer):
        return [part, *parameters_of(part)]
    return [part]


def _is_a(piece: object, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(piece).__mro__)
