"""Works out which ranks share a batch, so that tensor or pipeline parallelism does not multiply tokens/s.

Leans on `distributed_c10d._world.pg_map` for the list of groups.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from harness.training import callers
from harness.training.peers import sequence_number


def collectives() -> int:
    return sum(sequence_number(group) for group in list(c10d._world.pg_map))


def pipeline_length() -> int | None:
    """Called in a backward pass: how many ranks the torch pipeline has that runs it, if one does."""
    for frame in callers.frames():
        if (
            frame.f_globals.get("__name__") == "torch.distributed.pipelining.stage"
            and "self" in frame.f_locals
        ):
            return int(frame.f_locals["self"].group_size)
    return None


def data_parallel_rank(
    root: nn.Module | None, parameters: list[Tensor], sampler_rank: int | None, computes_alone: bool
) -> int | None:
    """None where nothing tells. `computes_alone`: the rank has a loss, reached with no collective."""
    if isinstance(sampler_rank, int):
        return sampler_rank
    if not dist.is_initialized():
        return None
    whole = all(group.size() == dist.get_world_size() for group in c10d._world.pg_map)
    if isinstance(root, DistributedDataParallel):
        return int(dist.get_rank(root.process_group))
    if type(root).__name__ == "DeepSpeedEngine":
        return int(dist.get_rank(getattr(root, "data_parallel_group", None)))
    kinds = {base.__name__ for part in (root.modules() if root else ()) for base in type(part).__mro__}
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
