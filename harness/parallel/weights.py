"""Keeps one model on all ranks: equal weights at the start, then equal gradients."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from harness.errors import Refusal, notify
from harness.parallel import checksums, gradients, guesses
from harness.parallel.deferred import DeferredChecks
from harness.parallel.gpu import graphs
from harness.parallel.mode import Mode
from harness.parallel.models import Models, distinct, leaves, parameters_of
from harness.parallel.peers import Peers
from harness.parallel.private_group import PrivateGroup
from harness.patching import Function, around
from harness.sharded import is_sharded

# A check reads every weight. Most drift begins at once, so early checks come often.
CHECK_EVERY = 128


class WeightSync:
    """Broadcasts the initial weights, averages each backward pass, and checks that the weights stay equal."""

    def __init__(
        self, mode: Mode, peers: Peers, models: Models, group: PrivateGroup, checks: DeferredChecks
    ) -> None:
        self._mode, self._peers, self._models, self._group = mode, peers, models, group
        self._checks, self._checksums = checks, checksums.Checksums(group, checks)
        self._reducer: gradients.GradientReducer | None = None
        self._buffers = checksums.BufferSync([], group)
        # All parameters of the trained models, frozen ones too, and what that list was made from.
        self._weights: list[Tensor] = []
        self._made_from: list[int] = []
        # Parameters that the script updates itself, with no optimizer.
        self._manual: list[Tensor] = []
        # What the first broadcast replaced, in case the script turns out to be distributed by itself.
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._rounds = 0
        self._has_new_weights = True
        self._has_captured = False

    def install(self) -> None:
        self._mode.on_switch_to_observe.append(self._restore_weights)
        around(ReduceLROnPlateau, "step")(self._plateau_step)

    def broadcast_initial(self, optimizer: Optimizer) -> None:
        """Give a new optimizer's model rank 0's weights, before any forward pass uses them."""
        own = list(parameters_of(optimizer))
        if any(is_sharded(parameter) for parameter in own):
            self._mode.stop_averaging()
            return
        if self._rounds and not any(isinstance(parameter, nn.Parameter) for parameter in own):
            raise Refusal(
                f"the optimizer made at {guesses.script_line()} tunes plain tensors during training, and "
                "the harness cannot tell whether ranks should share them. Make them nn.Parameter if so; "
                "otherwise run on one rank."
            )
        self._has_new_weights = True
        self._drop_reducer()
        tensors = [*self._current_weights(), *(b for root in self._models.roots() for b in root.buffers())]
        tensors = [t for t in tensors if not (nn.parameter.is_lazy(t) or t.is_meta or t.is_sparse)]
        self._peers.rounds += 1
        checksums.require_same_shapes(tensors, self._group)
        self._equalize(tensors, may_wait=not self._rounds)

    def before_backward(self, outputs: list[Tensor]) -> bool:
        """False if nothing is trained."""
        self._models.drop_replaced_optimizers()
        if not self._models.optimized():
            self._find_manual(outputs)
        if reducer := self._begin_round():
            reducer.begin()
        return reducer is not None

    def after_backward(self, loss: Tensor | None) -> Tensor:
        """Average the gradients, and give the ranks' mean loss."""
        assert self._reducer is not None
        self._peers.rounds += 1
        self._stop_on_flags(self._reducer.finish(loss))
        if not graphs.is_capturing():
            self._end_round()
        return self._reducer.mean_loss

    def prepare_for_replays(self) -> None:
        """The script is capturing a CUDA graph that reads or writes gradients."""
        self._has_captured = True
        if self._reducer:
            self._reducer.prepare_for_replays()

    def replay(self, run: Callable[[], None]) -> None:
        """A captured round. The graph averages the gradients, and all else happens outside it."""
        if reducer := self._reducer or self._prepare():
            self._stop_on_flags(reducer.announce_round())
        self._peers.rounds += 1
        run()
        self._end_round()

    def average_assigned(self) -> None:
        """Before an optimizer steps on gradients that no backward pass made."""
        if reducer := self._begin_round():
            reducer.use_existing()
            self.after_backward(None)

    def finish(self) -> None:
        """The script has ended. Stop any rank that still trains; if none does, compare the last weights."""
        reducer, self._reducer = self._reducer, None
        if reducer and not reducer.join_empty(gradients.EXITED).changed:
            self._checks.flush()
            self._check_weights(may_wait=True)

    def _begin_round(self) -> gradients.GradientReducer | None:
        if is_captured := graphs.is_capturing():
            self._require_capturable()
        if reducer := self._prepare():
            self._stop_on_flags(reducer.announce_round())
        if is_captured:
            self.prepare_for_replays()
        return reducer

    def _end_round(self) -> None:
        self._rounds += 1
        self._checks.poll()
        if self._has_new_weights or self._rounds % CHECK_EVERY == 0 or self._rounds.bit_count() == 1:
            self._check_weights(may_wait=self._rounds == 1)
            self._buffers.find_changing(self._checksums, may_wait=self._rounds == 1)
        self._buffers.sync()

    def _require_capturable(self) -> None:
        captures = f"{guesses.script_line()} captures a training step in a CUDA graph"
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
        optimized = self._models.optimized() or self._manual
        if (made_from := [id(p) for p in optimized]) != self._made_from:
            roots = self._models.roots() if optimized else []
            # Parameters outside the optimizers count too, because clipping reads their gradients.
            self._weights = distinct(chain(*(root.parameters() for root in roots), optimized))
            self._buffers = checksums.BufferSync(roots, self._group)
            self._made_from = made_from
        return self._weights

    def _prepare(self) -> gradients.GradientReducer | None:
        trained = [p for p in self._current_weights() if p.requires_grad and not nn.parameter.is_lazy(p)]
        if self._reducer is not None and self._reducer.layout != gradients.layout(trained):
            self._drop_reducer()
        if self._reducer is None and trained:
            self._peers.rounds += 1
            checksums.require_same_shapes(trained, self._group)
            self._group.prepare_for(self._weights)
            self._reducer = gradients.GradientReducer(trained, self._group)
            if self._has_captured:
                self._reducer.prepare_for_replays()
            self._overwritten = []
        return self._reducer

    def _drop_reducer(self) -> None:
        """All ranks drop the old buckets together, or they would send each other unequal messages."""
        if reducer := self._reducer:
            self._peers.rounds += 1
            self._stop_on_flags(reducer.join_empty(gradients.CHANGED))
            self._reducer = None
            reducer.close()

    def _stop_on_flags(self, outcome: gradients.ReduceOutcome) -> None:
        if outcome.exited:
            self._reducer = None
            notify(f"another rank's script has ended, so this stops after step {self._peers.progress.step}.")
            raise SystemExit(0)
        if outcome.changed:
            raise Refusal(
                "the ranks no longer train the same parameters: some froze, unfroze or added layers and "
                "others did not. Decide that by the step or the epoch, not by chance or one rank's batch."
            )

    def _find_manual(self, outputs: list[Tensor]) -> None:
        reached = [leaf for leaf in leaves(outputs) if isinstance(leaf, nn.Parameter)]
        if {id(parameter) for parameter in reached} - {id(known) for known in self._manual}:
            self._models.search(reached)
            self._manual = distinct(chain(*(root.parameters() for root in self._models.roots()), reached))
            self._has_new_weights = True
        elif not (self._manual or self._models.has_had_optimizer):
            raise Refusal(
                f"backward() at {guesses.script_line()} reaches no nn.Parameter and there is no optimizer, "
                "so the harness cannot tell which tensors are weights. Update them with torch.optim, or run "
                "on one rank."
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
        weights = [weight for weight in self._weights if not nn.parameter.is_lazy(weight)]
        step = self._peers.progress.step

        def judge(unequal: list[int]) -> None:
            if unequal:
                raise Refusal(
                    f"the ranks' weights differ by step {step}, first in "
                    f"{checksums.name_of(weights[unequal[0]], self._models.roots())}. The script changes "
                    "weights or the learning rate by something that only one rank sees, such as its own "
                    "batch or random numbers. Make that equal on all ranks, or run on one rank."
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
