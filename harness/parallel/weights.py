"""Keeps one model on all ranks: equal weights at the start, then equal gradients."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.observe.hooks import Backward
from harness.parallel import caller, checksums, gradients
from harness.parallel.deferred import DeferredChecks, is_due
from harness.parallel.gpu import graphs
from harness.parallel.mode import Mode
from harness.parallel.models import Models, distinct
from harness.parallel.peers import Peers
from harness.parallel.private_group import PrivateGroup
from harness.patching import Function, around
from harness.sharded import is_sharded
from harness.tensors import parameters_of

OWN_FIGURES = (
    "Each rank computes its figures from its own batches, so a test of one can differ between ranks."
)


class WeightSync:
    """Broadcasts the initial weights, averages each backward pass, and checks that the weights stay equal."""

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
        self._reducer: gradients.GradientReducer | None = None
        self._buffers = checksums.BufferSync([], group)
        # All parameters of the trained models, frozen ones too, and what that list was made from.
        self.all: list[Tensor] = []
        self._made_from: list[int] = []
        # Where this rank is in its data and its steps, which each round compares.
        self.position = 0
        self._loss_type = torch.float32
        # What the first broadcast replaced, in case the script turns out to be distributed by itself.
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._rounds = 0
        self._has_new_weights = True
        self._has_captured = self._has_grown = False
        # Whether ranks may run different numbers of backward passes for a step, and whether they now do.
        self._may_be_uneven = self.is_uneven = False

    def install(self) -> None:
        self._mode.on_switch_to_observe.append(self._restore_weights)
        around(ReduceLROnPlateau, "step")(self._plateau_step)

    def broadcast_initial(self, optimizer: Optimizer) -> None:
        """Give a new optimizer's model rank 0's weights, before any forward pass uses them."""
        own = list(parameters_of(optimizer))
        if any(is_sharded(parameter) for parameter in own):
            self._mode.stop_averaging()
            return
        self._has_new_weights = True
        self._drop_reducer()
        if not self._mode.averages:
            return
        tensors = [*self._current_weights(), *(b for root in self._models.roots() for b in root.buffers())]
        tensors = [t for t in tensors if not (nn.parameter.is_lazy(t) or t.is_meta or t.is_sparse)]
        checksums.require_same_shapes(tensors, self._group)
        self._equalize(tensors, may_wait=not self._rounds)

    def before_backward(self, backward: Backward) -> bool:
        """False if nothing is averaged."""
        models = self._models
        models.drop_replaced_optimizers()
        if models.is_searching and not graphs.is_capturing():
            models.find_manual(backward.outputs, backward.inputs, self._current_weights())
        if not (models.has_had_optimizer or models.manual):
            raise Refusal(
                f"backward() at {caller.line()} reaches no nn.Parameter and there is no optimizer, "
                "so the harness cannot tell which tensors are weights. Update them with torch.optim, or run "
                "on one rank."
            )
        if backward.loss is not None and backward.loss.dtype == torch.float64:
            self._loss_type = torch.float64
        if reducer := self._begin_round():
            reducer.begin()
        return reducer is not None

    def after_backward(self, loss: Tensor | None) -> Tensor:
        """Average the gradients, and give the ranks' mean loss."""
        reducer = self._reducer
        assert reducer is not None
        outcome = reducer.finish(loss)
        self._act_on(outcome)
        if outcome.exited:  # Those ranks have sent zeros.
            for mean in (reducer.mean_loss, *(p.grad.data for p in reducer.parameters if p.grad is not None)):
                mean.mul_(self._group.size / (self._group.size - outcome.exited))
        elif not graphs.is_capturing():
            self._end_round()
        return reducer.mean_loss

    def prepare_for_replays(self) -> None:
        """The script is capturing a CUDA graph that reads or writes gradients."""
        self._has_captured = True
        if self._reducer:
            self._reducer.prepare_for_replays()

    def replay(self, run: Callable[[], None]) -> None:
        """A captured round. The graph averages the gradients, and all else happens outside it."""
        self._announce_round(self._reducer or self._prepare())
        run()
        self._end_round()

    def average_assigned(self) -> None:
        """Before an optimizer steps on gradients that no backward pass made."""
        if reducer := self._begin_round():
            reducer.use_existing()
            self.after_backward(None)

    def allow_uneven_passes(self) -> None:
        """After a round, when all ranks are known to be at the same place."""
        self._may_be_uneven = True
        if self._reducer:
            self._reducer.flags_come_first = True

    def join_backward_passes(self) -> None:
        """Before an optimizer step: add zeros to the backward passes that other ranks still run."""
        while self._may_be_uneven and (reducer := self._reducer):
            was_uneven = self.is_uneven
            self._announce_round(reducer, gradients.STEPPING)
            # The last round makes the gradients equal again, in case a rank has clipped its own too soon.
            if self._reducer and (self.is_uneven or was_uneven):
                reducer.use_existing()
                self.after_backward(None)
                self._context.note(
                    "ranks run different numbers of backward passes for a step. Each rank's gradients are "
                    "added up, and the sums are averaged."
                )
            if not self.is_uneven:
                return

    def finish(self) -> None:
        """The script has ended. Stop any rank that still trains; if none does, compare the last weights."""
        reducer, self._reducer = self._reducer, None
        if reducer and reducer.join_empty(gradients.EXITED).changed:
            self._context.note(
                f"rank 0's script has ended while another rank's would train on. {OWN_FIGURES}"
            )
        elif reducer:
            self._checks.flush()
            self._check_weights(may_wait=True)

    def _begin_round(self) -> gradients.GradientReducer | None:
        if is_captured := graphs.is_capturing():
            self._require_capturable()
        self._announce_round(self._prepare())
        if is_captured:
            self.prepare_for_replays()
        return self._reducer

    def _announce_round(self, reducer: gradients.GradientReducer | None, reason: int | None = None) -> None:
        if reducer:
            reducer.position = self.position
            self._act_on(outcome := reducer.announce_round(reason))
            self.is_uneven = 0 < outcome.stepping < self._group.size

    def _end_round(self) -> None:
        self._rounds += 1
        self._checks.poll()
        if self._has_new_weights or is_due(self._rounds) or self._has_grown:
            self._check_weights(may_wait=self._rounds == 1)
            self._buffers.find_changing(self._checksums, may_wait=self._rounds == 1)
            if names := self._buffers.copied():
                self._context.note(
                    f"the buffer {names[0]} changes with the data, and follows rank 0's batches."
                )
        self._has_grown = False
        self._buffers.sync()

    def _require_capturable(self) -> None:
        captures = f"{caller.line()} captures a training step in a CUDA graph"
        if not self._rounds:
            raise Refusal(
                f"{captures}, and NCCL cannot connect the ranks during a capture. Run a step before it, as "
                "PyTorch's notes on CUDA graphs advise, or run on one rank."
            )
        if not self._group.uses_nccl or any(p.requires_grad and p.is_cpu for p in self._current_weights()):
            raise Refusal(
                f"{captures}, whose replays can average gradients only through NCCL. Give each rank a GPU of "
                "its own that holds the whole model, or run on one rank."
            )

    def _current_weights(self) -> list[Tensor]:
        optimized = self._models.trained()
        if (made_from := [id(p) for p in optimized]) != self._made_from:
            roots = self._models.roots() if optimized else []
            # Parameters outside the optimizers count too, because clipping reads their gradients.
            self.all = distinct(chain(*(root.parameters() for root in roots), optimized))
            self._buffers = checksums.BufferSync(roots, self._group)
            self._made_from, self._has_grown = made_from, True
        return self.all

    def _prepare(self) -> gradients.GradientReducer | None:
        trained = [p for p in self._current_weights() if p.requires_grad and not nn.parameter.is_lazy(p)]
        old = self._reducer
        if old and (old.layout != gradients.layout(trained) or old.mean_loss.dtype != self._loss_type):
            self._drop_reducer()
        if self._reducer is None and trained and self._mode.averages:
            checksums.require_same_shapes(trained, self._group)
            self._group.prepare_for(self.all)
            self._reducer = gradients.GradientReducer(trained, self._group, self._loss_type)
            self._reducer.flags_come_first = self._may_be_uneven
            if self._has_captured:
                self._reducer.prepare_for_replays()
            self._overwritten = []
        return self._reducer

    def _drop_reducer(self) -> None:
        """All ranks drop the old buckets together, or they would send each other unequal messages."""
        if reducer := self._reducer:
            self._act_on(reducer.join_empty(gradients.CHANGED))
            self._reducer = None
            reducer.close()

    def _act_on(self, outcome: gradients.ReduceOutcome) -> None:
        step = self._peers.progress.step
        if outcome.exited:
            self._go_on_alone(step)
        elif outcome.changed:
            raise Refusal(
                "the ranks no longer train the same parameters: some froze, unfroze or added layers, or went "
                "on to another model, and others did not. Decide that by the step, the epoch or a validation "
                "score, not by chance or one rank's batches."
            )
        elif outcome.out_of_step:
            raise Refusal(
                f"the ranks are out of step after step {step}: before {caller.line()}, one has skipped a "
                "batch or an optimizer step, or left a loop, and another has not. Decide that alike on all "
                "ranks, or run on one. To skip a batch, multiply its loss by 0."
            )

    def _go_on_alone(self, step: int) -> None:
        """Rank 0 runs its script to the end, since it is the one that prints and saves."""
        reducer, self._reducer = self._reducer, None
        if self._peers.rank > 0:
            notify(f"another rank's script has ended, so this stops after step {step}.")
            raise SystemExit(0)
        if self._has_captured:
            raise Refusal(f"another rank's script has ended, and a CUDA graph needs all ranks. {OWN_FIGURES}")
        assert reducer is not None
        reducer.close()
        self._mode.stop_averaging()
        self._context.is_alone = True
        self._context.note(
            f"another rank's script has ended after step {step}, so rank 0 trains on alone, with one rank's "
            f"share of the data. {OWN_FIGURES}"
        )

    def _equalize(self, tensors: list[Tensor], may_wait: bool) -> None:
        """Sending them all costs a GPU less than waiting to learn which of them differ."""
        unequal = self._checksums.differing(tensors) if may_wait or not self._group.gpus else tensors
        if not self._rounds:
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
