"""Gathers what happens between two optimizer steps into one `step` record."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.observe import tensors
from harness.observe.clock import Duration
from harness.observe.hooks import BatchSize
from harness.observe.loss import LossPart, LossProbe
from harness.observe.recorder import Recorder
from harness.observe.tokens import ModelCall
from harness.observe.waits import WaitProbe
from harness.patching import Function, around, failed_probes, probe


class StepTotals:
    """What the backward passes of the current step add up to."""

    def __init__(self) -> None:
        self.backwards = self._samples_called = self._tokens_called = 0
        self.losses: list[LossPart] = []
        self.grad_norm: Any = None
        # Of the first backward pass only, so that accumulation keeps no batches alive.
        self.first_inputs: list[Tensor] = []
        self.batches: list[BatchSize] = []

    def add(self, loss: LossPart | None, calls: list[ModelCall], batches: list[BatchSize]) -> None:
        self.backwards += 1
        if loss is not None:
            self.losses.append(loss)
        self.batches += batches
        if not self.first_inputs:
            self.first_inputs = [call.input for call in calls]
        elif calls and not batches and calls[0].input is self.first_inputs[0]:
            return  # LBFGS and sharpness-aware training pass one batch through the model several times.
        self._samples_called += sum(call.samples or 0 for call in calls)
        self._tokens_called += sum(call.tokens or 0 for call in calls)

    def samples(self) -> int | None:
        return sum(batch.samples or 0 for batch in self.batches) or self._samples_called or None

    def tokens(self) -> int | None:
        # A compiled function shows no module call, which leaves the loader's batch.
        counted = self._tokens_called if self.first_inputs else sum(b.tokens or 0 for b in self.batches)
        return None if "token" in failed_probes else counted or None


class StepWriter:
    """Decides which optimizer's steps count, and writes each step's record from the probes' readings."""

    def __init__(self, recorder: Recorder, losses: LossProbe, waits: WaitProbe) -> None:
        self._recorder, self._losses, self.waits = recorder, losses, waits
        self.totals = StepTotals()
        # Replaced once the rank trains on a GPU.
        self.gpu_fields: Callable[[], dict[str, object]] = dict
        self.start_clock()
        self._primary: weakref.ref[Optimizer] | None = None
        # The ids of the optimizers that have stepped since the primary one last did.
        self._others: list[int] = []

    @probe("gradient norm")
    def install(self) -> None:
        around(torch.nn.utils.clip_grad, "clip_grad_norm_", torch.nn.utils)(self._clip_grad_norm)

    def start_clock(self) -> None:
        """Start-up is no part of the first step."""
        self._began = self._recorder.progress.clock.mark()
        self.waits.take()

    def ends_step(self, optimizer: Optimizer) -> bool:
        """Steps are counted on one optimizer. Another takes over when the first has fallen out of use."""
        primary = self._primary and self._primary()
        if optimizer is not primary:
            if not (primary is None or self.totals.batches or id(optimizer) in self._others):
                self._others.append(id(optimizer))
                return False
            self._primary = weakref.ref(optimizer)
        self._others = []
        return True

    def write(self, optimizer: Optimizer | None, waited: list[Duration]) -> StepTotals:
        totals, self.totals = self.totals, StepTotals()
        progress, duration = self._recorder.progress, Duration()
        self._began, progress.phase = progress.clock.mark(self._began, duration), "data"
        self._recorder.write_step(
            loss=self._losses.of_step(totals.losses, optimizer),
            lr=None if optimizer is None else _learning_rate(optimizer),
            grad_norm=tensors.for_log(totals.grad_norm),
            tokens=totals.tokens(),
            samples=totals.samples(),
            step_s=progress.clock.read(duration),
            data_s=progress.clock.read(*waited),
            wait_s=self.waits.take() if self._recorder.rank.world_size > 1 else None,
            ram_bytes=self._recorder.ram_bytes,
            **self.gpu_fields(),
        )
        return totals

    def write_other_loss(self, optimizer: Optimizer) -> None:
        """For a second optimizer with a loss of its own, as a GAN's generator has."""
        totals, self.totals = self.totals, StepTotals()
        if (loss := self._losses.of_step(totals.losses, optimizer)) is not None:
            metrics = {f"loss_{len(self._others) + 1}": loss}
            self._recorder.log.write("metrics", step=self._recorder.progress.step, metrics=metrics)

    def _clip_grad_norm(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and self.totals.backwards:
            self.totals.grad_norm = _gradient_norm(norm)
        return norm


@probe("gradient norm")
def _gradient_norm(norm: Tensor) -> Any:
    # Under FSDP2 the norm may be this rank's part only, and completing it would be a collective.
    is_whole = all(placement.is_replicate() for placement in getattr(norm, "placements", ()))
    return tensors.snapshot(norm) if is_whole else None


@probe("learning rate")
def _learning_rate(optimizer: Optimizer) -> Any:
    rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
    return tensors.for_log(tensors.snapshot(rate)) if isinstance(rate, Tensor) else rate and float(rate)


@probe("resumed step")
def steps_taken(optimizer: Optimizer) -> int:
    """What a restored optimizer remembers. 0 for a new one, and for one that does not count, as SGD."""
    counts = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    return max((int(count) for count in counts if isinstance(count, int | float | Tensor)), default=0)
