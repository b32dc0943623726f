"""What the harness does around each backward pass and step to make a one-process script data-parallel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.context import Context
from harness.errors import Refusal, say
from harness.training import callers
from harness.training.channel import Channel
from harness.training.loaders import Feed
from harness.training.losses import Part
from harness.training.models import Models
from harness.training.peers import Peers
from harness.training.randomness import Seeds
from harness.training.readings import Waits
from harness.training.replicas import Replicas
from harness.training.role import Role
from harness.training.steps import Tally
from harness.training.variety import Variety


class Parallel:
    def __init__(self, context: Context, role: Role, peers: Peers, models: Models, seeds: Seeds) -> None:
        self._context, self.role, self._seeds = context, role, seeds
        self._channel = Channel(context)
        self.replicas = Replicas(context, role, peers, models, self._channel)
        self._variety = Variety(self._channel, seeds)
        self._backwards = 0
        # For each optimizer, the count of backward passes at its last step.
        self._stepped_at: dict[int, int] = {}
        self._checked_step: int | None = None
        self._announced = False

    def before_backward(self) -> None:
        self._seeds.before_backward()

    @contextmanager
    def averaged(
        self, outputs: list[Tensor], loss: Tensor | None, weight: float, keeps_graph: bool, waits: Waits
    ) -> Iterator[None]:
        if not self.replicas.begin(outputs):
            yield
            return
        yield
        self._backwards += 1
        self._context.progress.phase = "sync"
        waits.start()
        try:
            own = None if loss is None else loss.detach()
            mean = self.replicas.finish(own if own is None or weight == 1 else own * weight)
        finally:
            waits.stop()
        # The script then prints one process's loss, and every rank takes the same turn on it. A graph
        # that is kept may need the value as it was.
        if loss is not None and not keeps_graph:
            loss.data.copy_(mean)

    def check_batches(self, tally: Tally, part: Part | None, fed: bool) -> None:
        step = self._context.progress.steps_this_attempt
        if fed or self._variety.proven or step == self._checked_step:
            return
        self._checked_step = step
        if self._context.options.split_batch:
            raise Refusal(
                f"--split-batch cuts a DataLoader's batches, and {callers.line()} reads from none. "
                "Leave that option out, and divide the script's batch size by the number of ranks."
            )
        self._variety.check([call.input for call in tally.first_calls], None if part is None else part.value)

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            if self._stepped_at.get(id(optimizer), 0) == self._backwards:
                self._seeds.before_backward()
                self.replicas.average_assigned()
            return None
        if not isinstance(optimizer, torch.optim.LBFGS):
            return None
        # Its line search decides on the loss, and must decide alike everywhere.
        return (optimizer,), {"closure": lambda: self._mean(closure())}

    def after_step(self, optimizer: Optimizer) -> None:
        self._stepped_at[id(optimizer)] = self._backwards

    def announce(self, tally: Tally, feeds: list[Feed]) -> None:
        if self._announced:
            return
        self._announced = True
        ranks, samples = self._channel.size, tally.samples()
        shared = [feed for feed in feeds if feed.plan and feed.plan.share.active]
        changes = ["equal starting weights", "gradients averaged"] if self.role.averages else []
        if shared and self._context.options.split_batch:
            changes.append("each batch split")
        elif shared:
            sampled = any(feed.plan and feed.plan.order for feed in shared)
            changes.append(
                "data shared out by DistributedSampler" if sampled else "batches dealt out in turn"
            )
        elif not feeds and self.role.averages:
            changes.append("other random numbers on each rank")
        changes.append("torch.save by rank 0")
        if samples is None:
            batch = f"The global batch size is {ranks} times the script's."
        elif self._context.options.split_batch:
            whole = round(sum((each.samples or 0) * ranks / (each.weight or 1) for each in tally.fetched))
            batch = f"Global batch size {whole}, as in the script."
        else:
            batch = f"Global batch size {samples * ranks} ({ranks} x {samples})."
        say(f"data-parallel on {ranks} ranks: {', '.join(changes)}. {batch}")

    def finish(self) -> None:
        if self.role.averages:
            self.replicas.leave()
            self._variety.at_end()

    def _mean(self, loss: Any) -> Any:
        mean = (
            self._channel.gather([float(loss.detach() if isinstance(loss, Tensor) else loss)]).mean().item()
        )
        return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean
