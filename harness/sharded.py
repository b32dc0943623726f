"""Tells whether a rank holds only a shard of a model, an optimizer or a tensor.

Goes by class names, so that no framework need be imported, and by FSDP1's two private attributes.
"""

from torch import nn, optim

CLASSES = {"FullyShardedDataParallel", "FSDPModule", "ZeroRedundancyOptimizer", "DTensor", "ShardedTensor"}
CLASSES |= {"DeepSpeedEngine", "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"}


def is_sharded(part: object) -> bool:
    pieces = [part]
    if isinstance(part, nn.Module):
        pieces += [*part.modules(), *part.parameters()]
    elif isinstance(part, optim.Optimizer):
        pieces += [parameter for group in part.param_groups for parameter in group["params"]]
    return any(
        any(kind.__name__ in CLASSES for kind in type(piece).__mro__)
        or hasattr(piece, "_is_flat_param")
        or hasattr(piece, "_fsdp_flattened")
        for piece in pieces
    )
