"""Reads a rank's data-parallel rank from its model's process group or device mesh."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from harness import collectives
from harness.tensors import parameters_of


def dp_rank(root: nn.Module | None, optimizer: Optimizer | None, computes_alone: bool) -> int | None:
    whole = all(group.size() == dist.get_world_size() for group in collectives.process_groups())
    parameters = [*parameters_of(optimizer)]
    modules = [] if root is None else list(root.modules())
    parameters += (p for module in modules for p in module.parameters(recurse=False))
    if isinstance(root, DistributedDataParallel):
        return int(dist.get_rank(root.process_group))
    if type(root).__name__ == "DeepSpeedEngine":
        return int(dist.get_rank(getattr(root, "data_parallel_group", None)))
    kinds = {base.__name__ for module in modules for base in type(module).__mro__}
    if meshed := [p for p in parameters if hasattr(p, "device_mesh")]:
        return _from_mesh(max((p.device_mesh for p in meshed), key=lambda m: m.ndim), "FSDPModule" in kinds)
    if whole and (computes_alone or kinds & {"FullyShardedDataParallel", "DistributedDataParallel"}):
        return dist.get_rank()
    return None


def _from_mesh(mesh: Any, under_fsdp: bool) -> int | None:
    names = mesh.mesh_dim_names or ()
    shared = [name.lower().startswith(("tp", "tensor", "model", "mp", "pp", "cp", "sp")) for name in names]
    if mesh.size() != dist.get_world_size():
        return None
    if not under_fsdp:
        return 0 if mesh.ndim == 1 and all(shared) else None
    # An unnamed second dimension may be replicas or tensor parallelism, and a flattened one may hide either.
    if (not names and mesh.ndim > 1) or any("cp" in name.lower().split("_")[1:] for name in names):
        return None
    rank = 0
    for dim, place in enumerate(mesh.get_coordinate()):
        if not (names and shared[dim]):
            rank = rank * mesh.size(dim) + place
    return rank
