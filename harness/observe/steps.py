"""Gathers what happens between two optimizer steps into one `step` record."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from harness import tensors
from harness.observe.clock import Duration
from harness.observe.loss import LossPart, LossProbe
from harness.observe.passes import BatchSize, ModelCall, new_rows
from harness.observe.recorder import Recorder
from harness.observe.waits import WaitProbe
from harness.patching import Function, around, failed_probes, probe
from harness.tensors import first_parameter


class StepTotals:
    """What the backward passes of the current step add up to."""

    backwards = _samples_called = _tokens_called = 0
    grad_norm: Any = None
    # Passes with samples of their own, and those that `zero_grad` has undone, as it does an attack's.
    micro_batches, undone, is_cleared = 0, 0, False
    is_skipped = False  # By a loss scaler.

    def __init__(self) -> None:
        self.losses: list[LossPart] = []
        # Of the first backward pass only, so that accumulation keeps no batches alive.
        self.first_inputs: list[Tensor] = []
        self.batches: list[BatchSize] = []

    def add(self, loss: LossPart | None, calls: list[ModelCall], batches: list[BatchSize]) -> None:
        if self.is_cleared:
            self._samples_called = self._tokens_called = self.micro_batches = 0
            self.undone, self.batches = len(self.losses), [] if batches else self.batches
        self.backwards, self.is_cleared, is_first = self.backwards + 1, False, not self.first_inputs
        self.losses += [loss] if loss else []
        self.batches += batches
        is_same_input = not is_first and (not calls or calls[0].input is self.first_inputs[0])
        if self.micro_batches and not batches and is_same_input:
            return  # A further term of the loss, or a line search, has no samples of its own.
        self._samples_called += (rows := sum(new_rows(calls)))
        for call in calls:
            self._tokens_called += call.tokens or 0
            self.first_inputs += [call.input] if is_first and call.input is not None else []
        is_term = self.micro_batches and not batches and self.batches and self.batches[-1].samples == rows
        self.micro_batches += not is_term

    def samples(self) -> int | None:
        return sum(b.samples or 0 for b in self.batches if not b.is_evaluated) or self._samples_called or None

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
        self.on_write: Function = lambda totals, loss, norm: None
        self.start_clock()
        self.primary: weakref.ref[Optimizer] | None = None
        # The ids of the optimizers that have stepped since the primary one last did, and of all that have.
        self._others: list[int] = []
        self._known: set[int] = set()

    @probe("gradient norm")
    def install(self) -> None:
        around(torch.nn.utils.clip_grad, "clip_grad_norm_", torch.nn.utils)(self._clip_grad_norm)

    def start_clock(self) -> None:
        """Start-up is no part of the first step."""
        self._began = self._recorder.progress.clock.mark()
        self.waits.take()

    def ends_step(self, optimizer: Optimizer) -> bool:
        """Steps are counted on one optimizer. Another takes over when the first has fallen out of use."""
        if optimizer is not (primary := self.primary and self.primary()):
            # One that first steps late, and with the same parameters, is the next stage's.
            is_late = id(optimizer) not in self._known and self._recorder.progress.steps_this_attempt > 1
            replaces = primary is None or (is_late and first_parameter(optimizer) is first_parameter(primary))
            self._known.add(id(optimizer))
            if not (replaces or self.totals.batches or id(optimizer) in self._others):
                self._others.append(id(optimizer))
                return False
            self.primary = weakref.ref(optimizer)
        self._others = []
        return True

    def write(self, optimizer: Optimizer | None, waited: list[Duration]) -> StepTotals:
        totals, self.totals = self.totals, StepTotals()
        progress, duration = self._recorder.progress, Duration()
        self._began, progress.phase = progress.clock.mark(self._began, duration), "other"
        loss, norm = self._loss(totals, optimizer), tensors.for_log(totals.grad_norm)
        fields = {
            "loss": loss,
            "lr": None if optimizer is None else _learning_rate(optimizer),
            "grad_norm": norm,
            "nonfinite": self.on_write(totals, loss, norm),
            "tokens": totals.tokens(),
            "samples": totals.samples(),
            "step_s": progress.clock.read(duration),
            "data_s": progress.clock.read(*waited),
            "wait_s": self.waits.take() if self._recorder.rank.world_size > 1 else None,
            "ram_bytes": self._recorder.ram_bytes,
        }
        self._recorder.write_step(fields | self.gpu_fields())
        return totals

    def write_other_loss(self, optimizer: Optimizer) -> None:
        """For a second optimizer with a loss of its own, as a GAN's generator has."""
        totals, self.totals = self.totals, StepTotals()
        if (loss := self._loss(totals, optimizer)) is not None:
            metrics = {f"loss_{len(self._others) + 1}": loss}
            self._recorder.log.write("metrics", step=self._recorder.progress.step, metrics=metrics)

    def _loss(self, totals: StepTotals, optimizer: Optimizer | None) -> Any:
        # LBFGS returns the loss at which it started; the later ones belong to its line search.
        parts = totals.losses[:1] if isinstance(optimizer, LBFGS) else totals.losses[totals.undone :]
        return tensors.for_log(self._losses.of_step(parts, totals.micro_batches)) if parts else None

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
