"""Keeps one model on all ranks: equal weights at the start, and checks that they stay so."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from harness.context import RankContext
from harness.errors import Refusal
from harness.parallel import checksums
from harness.parallel.deferred import DeferredChecks, is_due
from harness.parallel.mode import Mode
from harness.parallel.models import Models, distinct
from harness.parallel.peers import Peers
from harness.parallel.private_group import PrivateGroup
from harness.patching import Function, around


class WeightSync:
    """Broadcasts the initial weights, keeps the buffers equal, and compares the weights now and then."""

    def __init__(
        self,
        context: RankContext,
        mode: Mode,
        peers: Peers,
        models: Models,
        group: PrivateGroup,
        checks: DeferredChecks,
    ) -> None:
        self._context = context
        self._mode, self._peers, self._models, self._group = mode, peers, models, group
        self._checks, self._checksums = checks, checksums.Checksums(group, checks)
        self._buffers = checksums.BufferSync([], group)
        # All parameters of the trained models, frozen ones too, and what that list was made from.
        self.all: list[Tensor] = []
        self._made_from: list[int] = []
        # What the first broadcast replaced, in case the script turns out to be distributed by itself.
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self.rounds = 0
        self._has_new_weights = True
        self._has_grown = False

    def install(self) -> None:
        self._mode.on_switch_to_observe.append(self._restore_weights)
        around(ReduceLROnPlateau, "step")(self._plateau_step)

    def broadcast_initial(self) -> None:
        """Give a new optimizer's model rank 0's weights, before any forward pass uses them."""
        self._has_new_weights = True
        tensors = [*self.current(), *(b for root in self._models.roots() for b in root.buffers())]
        tensors = [t for t in tensors if not (nn.parameter.is_lazy(t) or t.is_meta or t.is_sparse)]
        checksums.require_same_shapes(tensors, self._group)
        self._equalize(tensors, may_wait=not self.rounds)

    def drop_overwritten(self) -> None:
        """Once gradients are averaged, there is no way back to the ranks' own weights."""
        self._overwritten = []

    def after_round(self) -> None:
        self.rounds += 1
        self._checks.poll()
        if self._has_new_weights or is_due(self.rounds) or self._has_grown:
            self._check_weights(may_wait=self.rounds == 1)
            self._buffers.find_changing(self._checksums, may_wait=self.rounds == 1)
            if names := self._buffers.copied():
                self._context.note(
                    f"the buffer {names[0]} changes with the data, and follows rank 0's batches."
                )
        self._has_grown = False
        self._buffers.sync()

    def finish(self) -> None:
        self._checks.flush()
        self._check_weights(may_wait=True)

    def current(self) -> list[Tensor]:
        optimized = self._models.trained()
        if (made_from := [id(p) for p in optimized]) != self._made_from:
            roots = self._models.roots() if optimized else []
            # Parameters outside the optimizers count too, because clipping reads their gradients.
            self.all = distinct(chain(*(root.parameters() for root in roots), optimized))
            self._buffers = checksums.BufferSync(roots, self._group)
            self._made_from, self._has_grown = made_from, True
        return self.all

    def _equalize(self, tensors: list[Tensor], may_wait: bool) -> None:
        """Sending them all costs a GPU less than waiting to learn which of them differ."""
        unequal = self._checksums.differing(tensors) if may_wait or not self._group.gpus else tensors
        if not self.rounds:
            self._overwritten += [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in unequal]
        if unequal:
            self._group.prepare_for(unequal)
            self._group.broadcast(unequal)

    def _check_weights(self, may_wait: bool) -> None:
        weights = [weight for weight in self.all if not nn.parameter.is_lazy(weight)]
        step = self._peers.progress.step

        def judge(unequal: list[int]) -> None:
            if unequal:
                raise Refusal(
                    f"the ranks' weights differ by step {step}, first in "
                    f"{checksums.name_of(weights[unequal[0]], self._models.roots())}. The script changes "
                    "weights or the learning rate by something that only one rank sees, such as its own "
                    "batch or random numbers. Make that equal on all ranks, put a tensor that you update by "
                    "hand into an optimizer, or run on one rank."
                )

        if self._has_new_weights:
            # Lazy layers, and weights that the script set from its data, missed the first broadcast.
            self._equalize(weights, may_wait)
            self._has_new_weights = False
        else:
            self._checksums.compare(weights, judge, may_wait)

    def _restore_weights(self) -> None:
        for tensor, before in reversed(self._overwritten):
            tensor.data.copy_(before)
        self._overwritten = []

    def _plateau_step(self, original: Function, scheduler: Any, metrics: Any, *args: Any, **kw: Any) -> Any:
        if self._mode.averages:
            with torch.no_grad():
                metrics = self._peers.broadcast(f"plateau/{self._peers.call_key()}", float(metrics))
        return original(scheduler, metrics, *args, **kw)
