"""Works out which ranks share a batch, so that tensor or pipeline parallelism does not multiply tokens/s."""

import os
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from harness import collectives, frames
from harness.observe.hooks import Epoch
from harness.observe.recorder import Recorder
from harness.patching import probe


class TopologyProbe:
    """Watches the first step, and then logs this rank's data-parallel rank, or that it is unknown."""

    def __init__(self, recorder: Recorder, ranks_per_batch: int | None) -> None:
        self._recorder, self._ranks_per_batch = recorder, ranks_per_batch
        self._collectives_at_forward: int | None = None
        # The rank has a loss, and reached it with no collective.
        self._computes_alone = False
        self._pipeline_stages: int | None = None

    @probe("topology")
    def before_forward(self) -> None:
        self._collectives_at_forward = collectives.count(collectives.process_groups()) or 0

    @probe("topology")
    def before_backward(self, has_loss: bool) -> None:
        entered = collectives.count(collectives.process_groups()) or 0
        self._computes_alone = has_loss and entered == self._collectives_at_forward
        for frame in frames.callers_in("torch.distributed.pipelining.stage"):
            self._pipeline_stages = getattr(frame.f_locals.get("self"), "group_size", self._pipeline_stages)

    def log(self, model: Any, optimizer: Optimizer | None, epochs: list[Epoch], data_parallel: bool) -> None:
        rank = self._find(model, optimizer, epochs, data_parallel)
        self._recorder.log.write("info", dp_rank=rank, dp_known=rank is not None)

    @probe("topology")
    def _find(self, model: Any, optimizer: Any, epochs: list[Epoch], data_parallel: bool) -> int | None:
        own = self._recorder.rank
        if given := os.environ.get("DMON_DP_RANK", "").strip():
            return int(given) if given.isdecimal() else None
        if self._ranks_per_batch:
            return own.rank // self._ranks_per_batch
        if self._pipeline_stages == own.world_size:
            return 0
        if own.world_size == 1 or data_parallel:
            return own.rank
        if ranks := [epoch.sampler_rank for epoch in epochs if isinstance(epoch.sampler_rank, int)]:
            return ranks[0]
        return _from_model(model, optimizer, self._computes_alone) if dist.is_initialized() else None


def _from_model(root: nn.Module | None, optimizer: Optimizer | None, computes_alone: bool) -> int | None:
    whole = all(group.size() == dist.get_world_size() for group in collectives.process_groups())
    parameters = [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []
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
