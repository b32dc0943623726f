"""Keeps one model on all ranks: equal weights at the start, then equal gradients."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from harness.context import Context
from harness.errors import Refusal, say
from harness.training import agreement, callers, gradients
from harness.training.channel import Channel
from harness.training.models import Models, distinct, is_sharded, leaves, parameters_of
from harness.training.patching import Function, around
from harness.training.peers import Peers
from harness.training.role import Role

# A check reads every weight and waits for the GPU. Most drift begins at once, so they start out dense.
CHECK_EVERY = 128


class Replicas:
    def __init__(self, context: Context, role: Role, peers: Peers, models: Models, channel: Channel) -> None:
        self._context, self._role, self._peers = context, role, peers
        self._models, self._channel = models, channel
        self._exchange: gradients.Exchange | None = None
        self._buffers = agreement.Buffers([], channel)
        # All parameters of the trained models, frozen ones too, and what that list was made from.
        self._weights: list[Tensor] = []
        self._made_from: list[int] = []
        self._by_hand: list[Tensor] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._rounds = 0
        self._unproven = True

    def install(self) -> None:
        self._role.on_step_back.append(self._restore_weights)
        around(ReduceLROnPlateau, "step")(self._plateau_step)

    def adopt(self, optimizer: Optimizer) -> None:
        """Give a new optimizer's model rank 0's weights, before any forward pass uses them."""
        own = list(parameters_of(optimizer))
        if any(is_sharded(parameter) for parameter in own):
            self._role.averages = False
            return
        if self._rounds and not any(isinstance(parameter, nn.Parameter) for parameter in own):
            raise Refusal(
                f"the optimizer made at {callers.line()} tunes plain tensors in the middle of training, and "
                "the harness cannot tell whether ranks should share them. Make them nn.Parameter if so; "
                "otherwise run on one rank."
            )
        self._unproven = True
        if self._exchange is not None:
            self._retire()
        tensors = [*self._current_weights(), *(b for root in self._models.roots() for b in root.buffers())]
        tensors = [t for t in tensors if not (nn.parameter.is_lazy(t) or t.is_meta or t.is_sparse)]
        self._peers.exchanges += 1
        agreement.require_same_shapes(tensors, self._channel)
        unlike = [tensors[i] for i in agreement.differing(tensors, self._channel)]
        if not self._rounds:
            self._overwritten += [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in unlike]
        self._channel.broadcast(unlike)

    def begin(self, outputs: list[Tensor]) -> bool:
        """Before a backward pass. False if nothing is trained."""
        self._models.settle()
        if not self._models.optimized():
            self._find_by_hand(outputs)
        exchange = self._prepare()
        if exchange is not None:
            exchange.begin()
        return exchange is not None

    def finish(self, loss: Tensor | None) -> Tensor:
        """After a backward pass: average the gradients, and give the ranks' mean loss."""
        assert self._exchange is not None
        self._peers.exchanges += 1
        outcome = self._exchange.finish(loss)
        self._heed(outcome)
        self._rounds += 1
        if self._unproven or self._rounds % CHECK_EVERY == 0 or self._rounds.bit_count() == 1:
            self._check_weights()
            self._buffers.find_moving()
        self._buffers.align()
        return self._exchange.mean_loss

    def average_assigned(self) -> None:
        """Before an optimizer steps on gradients that no backward pass made."""
        if exchange := self._prepare():
            exchange.use_existing()
            self.finish(None)

    def leave(self) -> None:
        """The script has ended. Let go any rank that still trains; if none does, prove the last weights."""
        if self._exchange is not None:
            exchange, self._exchange = self._exchange, None
            if not exchange.join_empty(gradients.LEFT).changed:
                self._check_weights()

    def _current_weights(self) -> list[Tensor]:
        optimized = self._models.optimized() or self._by_hand
        if (made_from := [id(p) for p in optimized]) != self._made_from:
            roots = self._models.roots() if optimized else []
            # Parameters outside the optimizers count too, because clipping reads their gradients.
            self._weights = distinct(chain(*(root.parameters() for root in roots), optimized))
            self._buffers = agreement.Buffers(roots, self._channel)
            self._made_from = made_from
        return self._weights

    def _prepare(self) -> gradients.Exchange | None:
        trained = [p for p in self._current_weights() if p.requires_grad and not nn.parameter.is_lazy(p)]
        if self._exchange is not None and self._exchange.layout != gradients.layout(trained):
            self._retire()
        if self._exchange is None and trained:
            self._peers.exchanges += 1
            agreement.require_same_shapes(trained, self._channel)
            self._exchange = gradients.Exchange(trained, self._channel)
            self._overwritten = []
        return self._exchange

    def _retire(self) -> None:
        """All ranks drop the old buckets together, or they would send each other unequal messages."""
        assert self._exchange is not None
        self._peers.exchanges += 1
        self._heed(self._exchange.join_empty(gradients.CHANGED))
        self._exchange.close()
        self._exchange = None

    def _heed(self, outcome: gradients.Outcome) -> None:
        if outcome.left:
            self._exchange = None
            say(f"another rank's script has ended, so this stops after step {self._context.progress.step}.")
            raise SystemExit(0)
        if outcome.changed:
            raise Refusal(
                "the ranks no longer train the same parameters: some froze, unfroze or added layers and "
                "others did not. Decide that by the step or the epoch, not by chance or one rank's batch."
            )

    def _find_by_hand(self, outputs: list[Tensor]) -> None:
        reached = [leaf for leaf in leaves(outputs) if isinstance(leaf, nn.Parameter)]
        if {id(parameter) for parameter in reached} - {id(known) for known in self._by_hand}:
            self._models.search(reached)
            self._by_hand = distinct(chain(*(root.parameters() for root in self._models.roots()), reached))
            self._unproven = True
        elif not (self._by_hand or self._models.has_had_optimizer):
            raise Refusal(
                f"backward() at {callers.line()} reaches no nn.Parameter and there is no optimizer, so the "
                "harness cannot tell which tensors are weights. Update them with torch.optim, or run on "
                "one rank."
            )

    def _check_weights(self) -> None:
        weights = [weight for weight in self._weights if not nn.parameter.is_lazy(weight)]
        unlike = [weights[i] for i in agreement.differing(weights, self._channel)]
        if self._unproven:
            # Lazy layers, and weights that the script set from its data, were not there to be adopted.
            self._channel.broadcast(unlike)
            self._unproven = False
        elif unlike:
            raise Refusal(
                f"the ranks' weights differ by step {self._context.progress.step}, first in "
                f"{agreement.name_of(unlike[0], self._models.roots())}. The script changes weights or the "
                "learning rate by something that only one rank sees, such as its own batch or random "
                "numbers. Make that equal on all ranks, or run on one rank."
            )

    def _restore_weights(self) -> None:
        for tensor, before in reversed(self._overwritten):
            tensor.data.copy_(before)
        self._overwritten = []

    def _plateau_step(self, original: Function, scheduler: Any, metrics: Any, *args: Any, **kw: Any) -> Any:
        if self._role.averages:
            with torch.no_grad():
                metrics = self._peers.follow(f"plateau/{self._peers.here()}", float(metrics))
        return original(scheduler, metrics, *args, **kw)
