"""Averages the gradients in rounds that all ranks go through together, and acts on a rank that does not.

Uses torch's private `_current_graph_task_id`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.observe.gpu import streams
from harness.observe.hooks import Backward
from harness.parallel import caller, checksums, gradients
from harness.parallel.accumulation import Accumulation
from harness.parallel.mode import Mode
from harness.parallel.models import Models
from harness.parallel.private_group import PrivateGroup
from harness.parallel.weights import WeightSync
from harness.sharded import is_sharded
from harness.tensors import parameters_of

OWN_FIGURES = (
    "Each rank computes its figures from its own batches, so a test of one can differ between ranks."
)


class Averaging:
    """A round is a backward pass, a CUDA graph's replay, or an optimizer step on assigned gradients."""

    def __init__(
        self, context: RankContext, mode: Mode, models: Models, group: PrivateGroup, weights: WeightSync
    ) -> None:
        self._context, self._mode, self._models, self._group = context, mode, models, group
        self._weights, self._progress = weights, context.recorder.progress
        self._reducer: gradients.GradientReducer | None = None
        self.accumulation = Accumulation(self.average_accumulated)
        # Where this rank is in its data and its steps, which each round compares.
        self.position = 0
        self._loss_type = torch.float32
        self._has_captured = False
        # Whether ranks may run different numbers of backward passes for a step, and whether they now do.
        self._may_be_uneven = self.is_uneven = False

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if any(map(is_sharded, parameters_of(optimizer))):
            self._mode.stop_averaging()
            return
        self._drop_reducer()
        if self._mode.averages:
            self._weights.broadcast_initial()

    def run_backward(self, backward: Backward, run: Callable[[], None], keeps_graph: bool) -> Tensor | None:
        """Gives the ranks' mean loss, or None if nothing is averaged."""
        self._find_trained(backward)
        loss, weight, timed = backward.loss, backward.weight, self._context.loop.waits.timed
        own = None if loss is None else loss.detach() if weight == 1 else loss.detach() * weight
        reducer, stays_local = self._begin_round(may_stay_local=not keeps_graph)
        if reducer is None:
            run()
            return None
        if stays_local:
            self.accumulation.watch(reducer.parameters)
            work = reducer.begin_local(own)
            self._run_local(run)
            timed(work.wait)
            self._weights.after_round()
        else:
            self.accumulation.stop_watching()
            reducer.begin()
            run()
            timed(self._finish_round, reducer, own)
        self.accumulation.after_pass()
        return reducer.mean_loss

    def average_accumulated(self) -> None:
        """One rank may be alone in this. The others join it before their next round."""
        if torch._C._current_graph_task_id() >= 0:
            return  # An optimizer steps in a hook, and the thread that runs that pass holds the lock.
        with self.accumulation.lock:
            if (reducer := self._reducer) and reducer.has_local:
                self._context.loop.waits.timed(reducer.announce_round, gradients.READING)
                self._average_local(reducer)

    def prepare_for_replays(self) -> None:
        """The script is capturing a CUDA graph that reads or writes gradients."""
        self._has_captured = True
        if self._reducer:
            self._reducer.prepare_for_replays()

    def replay(self, run: Callable[[], None]) -> None:
        """A captured round. The graph averages the gradients, and all else happens outside it."""
        self._announce_round(self._reducer or self._prepare())
        run()
        self._weights.after_round()

    def average_assigned(self) -> None:
        """Before an optimizer steps on gradients that no backward pass made."""
        if reducer := self._begin_round()[0]:
            reducer.use_existing()
            self._finish_round(reducer, None)

    def allow_uneven_passes(self) -> None:
        """After a round, when all ranks are known to be at the same place."""
        self._may_be_uneven = self.accumulation.is_negotiated = True

    def join_backward_passes(self) -> None:
        """Before an optimizer step: add zeros to the backward passes that other ranks still run."""
        while self._may_be_uneven and (reducer := self._reducer):
            was_uneven = self.is_uneven
            self._announce_round(reducer, gradients.STEPPING)
            # The last round makes the gradients equal again, in case a rank has clipped its own too soon.
            if self._reducer and (self.is_uneven or was_uneven):
                reducer.use_existing()
                self._finish_round(reducer, None)
                self._context.note(
                    "ranks run different numbers of backward passes for a step. Each rank's gradients are "
                    "added up, and the sums are averaged."
                )
            if not self.is_uneven:
                return

    def finish(self) -> None:
        """The script has ended. Stop any rank that still trains; if none does, compare the last weights."""
        self.average_accumulated()
        reducer, self._reducer = self._reducer, None
        if reducer and self._with_flags_first(reducer).join_empty(gradients.EXITED).changed:
            self._context.note(
                f"rank 0's script has ended while another rank's would train on. {OWN_FIGURES}"
            )
        elif reducer:
            self._weights.finish()

    def _find_trained(self, backward: Backward) -> None:
        models = self._models
        models.drop_replaced_optimizers()
        if models.is_searching and not streams.is_capturing():
            models.find_manual(backward.outputs, backward.inputs, self._weights.current())
        if not (models.has_had_optimizer or models.manual):
            raise Refusal(
                f"backward() at {caller.line()} reaches no nn.Parameter and there is no optimizer, "
                "so the harness cannot tell which tensors are weights. Update them with torch.optim, or run "
                "on one rank."
            )
        if backward.loss is not None and backward.loss.dtype == torch.float64:
            self._loss_type = torch.float64

    def _begin_round(self, may_stay_local: bool = False) -> tuple[gradients.GradientReducer | None, bool]:
        """Also gives whether all ranks keep this pass's gradients to themselves."""
        if is_captured := streams.is_capturing():
            self._require_capturable()
        reducer = self._prepare()
        may_stay_local &= self.accumulation.is_negotiated and not (is_captured or self._has_captured)
        offers = reducer and may_stay_local and self.accumulation.may_stay_local(reducer.parameters)
        outcome = self._announce_round(reducer, gradients.LOCAL if offers else None)
        if is_captured:
            self.prepare_for_replays()
        return self._reducer, outcome.local == self._group.size

    def _announce_round(
        self, reducer: gradients.GradientReducer | None, reason: int | None = None
    ) -> gradients.ReduceOutcome:
        if reducer is None:
            return gradients.ReduceOutcome()
        self._with_flags_first(reducer).position = self.position
        if (outcome := reducer.announce_round(reason)).reading:
            self._average_local(reducer)
            # That rank may now hold a gradient, so it does not offer to keep the next ones local.
            outcome = reducer.announce_round(reason)
        self._act_on(outcome)
        self.is_uneven = 0 < outcome.stepping < self._group.size
        return outcome

    def _with_flags_first(self, reducer: gradients.GradientReducer) -> gradients.GradientReducer:
        reducer.flags_come_first |= self.accumulation.is_negotiated
        return reducer

    def _run_local(self, run: Callable[[], None]) -> None:
        self.accumulation.in_backward = True
        try:
            run()
        finally:
            self.accumulation.in_backward = False

    def _average_local(self, reducer: gradients.GradientReducer) -> None:
        self.accumulation.stop_watching()
        reducer.use_existing()
        self._context.loop.waits.timed(reducer.finish, None)

    def _finish_round(self, reducer: gradients.GradientReducer, loss: Tensor | None) -> None:
        outcome = reducer.finish(loss)
        self._act_on(outcome)
        if outcome.exited:  # Those ranks have sent zeros.
            for mean in (reducer.mean_loss, *(p.grad.data for p in reducer.parameters if p.grad is not None)):
                mean.mul_(self._group.size / (self._group.size - outcome.exited))
        elif not streams.is_capturing():
            self._weights.after_round()

    def _require_capturable(self) -> None:
        captures = f"{caller.line()} captures a training step in a CUDA graph"
        if not self._weights.rounds:
            raise Refusal(
                f"{captures}, and NCCL cannot connect the ranks during a capture. Run a step before it, as "
                "PyTorch's notes on CUDA graphs advise, or run on one rank."
            )
        if not self._group.uses_nccl or any(p.requires_grad and p.is_cpu for p in self._weights.current()):
            raise Refusal(
                f"{captures}, whose replays can average gradients only through NCCL. Give each rank a GPU of "
                "its own that holds the whole model, or run on one rank."
            )

    def _prepare(self) -> gradients.GradientReducer | None:
        trained = [p for p in self._weights.current() if p.requires_grad and not _is_lazy(p)]
        old = self._reducer
        if old and (old.layout != gradients.layout(trained) or old.mean_loss.dtype != self._loss_type):
            self._drop_reducer()
        if self._reducer is None and trained and self._mode.averages:
            checksums.require_same_shapes(trained, self._group)
            self._group.prepare_for(self._weights.all)
            self._reducer = gradients.GradientReducer(trained, self._group, self._loss_type)
            if self._has_captured:
                self._reducer.prepare_for_replays()
            self._weights.drop_overwritten()
        return self._reducer

    def _drop_reducer(self) -> None:
        """All ranks drop the old buckets together, or they would send each other unequal messages."""
        self.average_accumulated()
        if reducer := self._reducer:
            self._act_on(self._with_flags_first(reducer).join_empty(gradients.CHANGED))
            self._reducer = None
            reducer.close()

    def _act_on(self, outcome: gradients.ReduceOutcome) -> None:
        step = self._progress.step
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
        if self._group.rank > 0:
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


def _is_lazy(weight: Tensor) -> bool:
    """torch's own test is slow for a Parameter, and this runs for each in every pass."""
    return type(weight) is not nn.Parameter and nn.parameter.is_lazy(weight)
