"""What a rank can learn only during its first step, for the `info` record."""

import os

import torch
from torch.optim import Optimizer

from harness.context import Context
from harness.training import devices, layout, totals
from harness.training.inputs import Inputs
from harness.training.loaders import Loaders
from harness.training.models import Models
from harness.training.steps import steps_taken


class Opening:
    def __init__(self, context: Context, models: Models, loaders: Loaders, inputs: Inputs) -> None:
        self._context, self._models, self._loaders, self._inputs = context, models, loaders, inputs
        self._collectives_at_forward: int | None = None
        self._computes_alone: bool | None = None
        self._pipeline_length: int | None = None
        self._has_read_step = False
        inputs.on_first_call = self._at_forward

    def _at_forward(self) -> None:
        self._collectives_at_forward = layout.collectives()

    def at_backward(self, device: torch.device, has_loss: bool) -> None:
        if self._computes_alone is None:
            self._computes_alone = has_loss and self._collectives_at_forward == layout.collectives()
            self._pipeline_length = layout.pipeline_length()
            devices.report(self._context, device)

    def before_step(self, optimizer: Optimizer) -> None:
        """A script that resumes by itself goes on from its optimizer's count."""
        progress = self._context.progress
        if not (self._has_read_step or progress.step_is_told):
            progress.step = steps_taken(optimizer) or progress.step
        self._has_read_step = True

    def at_first_step(self, shared_out: bool) -> None:
        self._inputs.on_first_call = None
        context, feeds = self._context, self._loaders.current
        rank: int | None = context.placement.rank
        if told := os.environ.get("DMON_DP_RANK", "").strip():
            rank = int(told) if told.isdecimal() else None
        elif context.options.ranks_per_batch:
            rank = context.placement.rank // context.options.ranks_per_batch
        elif self._pipeline_length == context.placement.world_size:
            rank = 0
        elif context.placement.world_size > 1 and not shared_out:
            rank = layout.data_parallel_rank(
                self._inputs.root(),
                self._models.optimized(),
                next((feed.sampler_rank for feed in feeds if feed.sampler_rank is not None), None),
                bool(self._computes_alone),
            )
        context.log.write("info", dp_rank=rank, dp_known=rank is not None)
        if context.options.total_steps is None and (total := totals.certain_total(context.progress.step)):
            context.log.write("info", total_steps=total)
