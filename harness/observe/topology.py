"""Works out which ranks share a batch, so that tensor or pipeline parallelism does not multiply tokens/s."""

import os
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from harness import collectives, frames
from harness.observe.passes import Epoch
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
        from harness.observe import model_groups

        return model_groups.dp_rank(model, optimizer, self._computes_alone) if dist.is_initialized() else None
