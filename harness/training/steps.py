"""Gathers what happens between two optimizer steps into one `step` record."""

import weakref
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.context import Context
from harness.training import readings
from harness.training.inputs import Call
from harness.training.loaders import Fetched
from harness.training.losses import Losses, Part


@dataclass(slots=True)
class Tally:
    """The step in hand."""

    backwards: int = 0
    parts: list[Part] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    fetched: list[Fetched] = field(default_factory=list)
    grad_norm: Tensor | None = None

    def add(self, part: Part | None, calls: list[Call], fetched: list[Fetched]) -> None:
        self.backwards += 1
        if part is not None:
            self.parts.append(part)
        # LBFGS and sharpness-aware training pass one batch through the model several times.
        self.calls += [call for call in calls if all(call.input is not seen.input for seen in self.calls)]
        self.fetched += fetched

    @property
    def samples(self) -> int | None:
        return _total([each.samples for each in self.fetched or self.calls])

    @property
    def tokens(self) -> int | None:
        # A compiled function shows no module call, which leaves the loader's batch.
        return _total([each.tokens for each in self.calls or self.fetched])


class Steps:
    def __init__(self, context: Context, losses: Losses, waits: readings.Waits) -> None:
        self._context, self._losses, self._waits = context, losses, waits
        self.tally = Tally()
        self._began = perf_counter()
        self._primary: weakref.ref[Optimizer] | None = None
        # Optimizers that have stepped since the primary one last did.
        self._since: list[int] = []

    def start_clock(self) -> None:
        """Start-up is no part of the first step."""
        self._began = perf_counter()
        self._waits.take()

    def ends_step(self, optimizer: Optimizer) -> bool:
        """Steps are counted on one optimizer. Another takes over when the first has fallen out of use."""
        primary = self._primary and self._primary()
        if primary is None or self.tally.fetched or id(optimizer) in self._since:
            self._primary, primary = weakref.ref(optimizer), optimizer
        self._since = [] if optimizer is primary else [*self._since, id(optimizer)]
        return optimizer is primary

    def is_primary(self, optimizer: Optimizer) -> bool:
        return self._primary is None or self._primary() in (None, optimizer)

    def end(self, optimizer: Optimizer | None, data_s: float | None, has_peers: bool) -> None:
        tally, self.tally = self.tally, Tally()
        now, device = perf_counter(), self._waits.device
        step_s, self._began = now - self._began, now
        waited = self._waits.take()
        on_gpu = device is not None and device.type == "cuda"
        self._context.end_step(
            loss=self._loss(tally, optimizer),
            lr=_learning_rate(optimizer),
            grad_norm=None if tally.grad_norm is None else readings.later_sum([tally.grad_norm]),
            tokens=tally.tokens,
            samples=tally.samples,
            step_s=step_s,
            data_s=data_s,
            wait_s=waited if has_peers else None,
            # Read on the log's thread: the allocator's statistics take longer than all else here.
            vram_bytes=(lambda: torch.cuda.memory_reserved(device)) if on_gpu else None,
        )

    def end_aside(self, optimizer: Optimizer) -> None:
        """A second optimizer with a loss of its own, as a GAN's generator has."""
        tally, self.tally = self.tally, Tally()
        if loss := self._loss(tally, optimizer):
            metrics = {f"loss_{len(self._since) + 1}": loss}
            self._context.log.write("metrics", step=self._context.progress.step, metrics=metrics)

    def _loss(self, tally: Tally, optimizer: Optimizer | None) -> Any:
        # LBFGS returns the loss at which it started; the later ones belong to its line search.
        parts = tally.parts[:1] if isinstance(optimizer, torch.optim.LBFGS) else tally.parts
        return readings.later_sum(*self._losses.combine(parts)) if parts else None


def steps_taken(optimizer: Optimizer) -> int:
    """What a restored optimizer remembers. 0 for a new one, and for one that does not count, as SGD."""
    counts = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    return max((int(count) for count in counts if isinstance(count, int | float | Tensor)), default=0)


def _learning_rate(optimizer: Optimizer | None) -> Any:
    rate = optimizer.param_groups[0].get("lr") if optimizer and optimizer.param_groups else None
    return readings.later_sum([rate.detach().clone()]) if isinstance(rate, Tensor) else rate


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
