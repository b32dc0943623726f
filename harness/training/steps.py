"""Gathers what happens between two optimizer steps into one `step` record."""

import weakref
from functools import partial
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


class Tally:
    """The step in hand."""

    def __init__(self) -> None:
        self.backwards = 0
        self.parts: list[Part] = []
        self.grad_norm: Tensor | float | None = None
        # Of the first backward pass only, so that accumulation keeps no batches alive.
        self.first_calls: list[Call] = []
        self.fetched: list[Fetched] = []
        self._samples_called = self._tokens_called = self._samples_fetched = self._tokens_fetched = 0

    def add(self, part: Part | None, calls: list[Call], fetched: list[Fetched]) -> None:
        self.backwards += 1
        if part is not None:
            self.parts.append(part)
        for batch in fetched:
            self._samples_fetched += batch.samples or 0
            self._tokens_fetched += batch.tokens or 0
        self.fetched += fetched
        if not self.first_calls:
            self.first_calls = calls
        elif calls and not fetched and calls[0].input is self.first_calls[0].input:
            return  # LBFGS and sharpness-aware training pass one batch through the model several times.
        for call in calls:
            self._samples_called += call.samples or 0
            self._tokens_called += call.tokens or 0

    def samples(self) -> int | None:
        return self._samples_fetched or self._samples_called or None

    def tokens(self) -> int | None:
        # A compiled function shows no module call, which leaves the loader's batch.
        return (self._tokens_called if self.first_calls else self._tokens_fetched) or None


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
        if optimizer is not primary:
            if not (primary is None or self.tally.fetched or id(optimizer) in self._since):
                self._since.append(id(optimizer))
                return False
            self._primary = weakref.ref(optimizer)
        self._since = []
        return True

    def end(self, optimizer: Optimizer | None, data_s: float | None, has_peers: bool) -> None:
        tally, self.tally = self.tally, Tally()
        now, gpu = perf_counter(), self._waits.gpu
        step_s, self._began = now - self._began, now
        rate = optimizer.param_groups[0].get("lr") if optimizer and optimizer.param_groups else None
        self._context.end_step(
            loss=self._loss(tally, optimizer),
            lr=readings.total([readings.keep(rate)]) if isinstance(rate, Tensor) else rate,
            grad_norm=None if tally.grad_norm is None else readings.total([tally.grad_norm]),
            tokens=tally.tokens(),
            samples=tally.samples(),
            step_s=step_s,
            data_s=data_s,
            wait_s=self._waits.take() if has_peers else None,
            # Read on the log's thread: the allocator's statistics take longer than all else here.
            vram_bytes=None if gpu is None else partial(torch.cuda.memory_reserved, gpu),
        )

    def end_aside(self, optimizer: Optimizer) -> None:
        """A second optimizer with a loss of its own, as a GAN's generator has."""
        tally, self.tally = self.tally, Tally()
        if (loss := self._loss(tally, optimizer)) is not None:
            metrics = {f"loss_{len(self._since) + 1}": loss}
            self._context.log.write("metrics", step=self._context.progress.step, metrics=metrics)

    def _loss(self, tally: Tally, optimizer: Optimizer | None) -> Any:
        # LBFGS returns the loss at which it started; the later ones belong to its line search.
        parts = tally.parts[:1] if isinstance(optimizer, torch.optim.LBFGS) else tally.parts
        return readings.total(*self._losses.combine(parts)) if parts else None


def steps_taken(optimizer: Optimizer) -> int:
    """What a restored optimizer remembers. 0 for a new one, and for one that does not count, as SGD."""
    counts = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    return max((int(count) for count in counts if isinstance(count, int | float | Tensor)), default=0)
