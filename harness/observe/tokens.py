"""Counts the tokens and samples of the model's calls that a loss was computed from.

A permanent module hook would slow every layer, make torch.compile recompile and be pickled with the model.
So one global hook waits for an outermost call, and is removed until that call returns.

Uses torch's private tables of hooks, where a fixed key keeps compiled code valid, the local `kwargs` of
`Module._call_impl`, `_is_tracing`, `_opt_mod_attributes`, and `_get_sequence_nr`.
"""

import sys
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from harness import tensors
from harness.observe.loader import this_thread
from harness.observe.passes import ModelCall
from harness.observe.recorder import Progress
from harness.patching import failed_probes, probe

HOOK_KEY = -1
TRIAL_PASSES = 8
# An evaluation with gradients on is followed by no backward pass, and must not fill the memory.
MAX_CALLS, KEPT_INPUTS = 1 << 14, 4
_hooks: dict[int, Any] = torch_module._global_forward_pre_hooks


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a module is made of, as far as counting its inputs goes."""

    embeds: bool
    time_first: bool
    in_features: int | None  # A vector of this length is one sample, such as an agent's state.


class TokenProbe:
    """Collects the calls of the model that no backward pass has reached yet."""

    def __init__(self, progress: Progress, on_model_call: Callable[[], None]) -> None:
        self._progress, self._on_model_call = progress, on_model_call
        # By id, since a module that is a dataclass has no hash.
        self._infos: dict[int, ModelInfo] = {}
        self.calls: list[ModelCall] = []
        # The rows of each input that a module has got since the last batch, trained on or not.
        self.seen_rows: set[int | None] = set()
        self.model: Callable[[], nn.Module | None] = lambda: None
        self._hook, self._batches, self._calls_a_pass = self._before_forward, 0, 1
        self._after_hook = lambda *_: self._after_forward()  # No method, which deepcopy would copy.
        # The outermost call's module, and whether its first embedding may yet give a truer count.
        self._running: nn.Module | None = None
        self._refining = self._has_unreached = False
        # Watching inside the model costs time, so it goes on only where it has found something.
        self._trials_left, self._embedding_differs = TRIAL_PASSES, False
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

    def arm(self) -> None:
        self.disarm()
        _hooks[HOOK_KEY] = self._hook

    def disarm(self) -> None:
        _hooks.pop(HOOK_KEY, None)
        if (module := self._running) is not None:
            module._forward_hooks.pop(HOOK_KEY, None)
            module._forward_hooks_always_called.pop(HOOK_KEY, None)
        self._running, self._refining = None, False

    def note_batch(self) -> None:
        if get_ident() == self._progress.thread:
            self._batches, self.seen_rows = self._batches + 1, set()

    @probe("token")
    def take(self, outputs: list[Tensor]) -> list[ModelCall]:
        """The calls that lead to these, of the first module that has any. With no outputs, all of those."""
        calls, self.calls, self._trials_left = self.calls, [], self._trials_left - 1
        self._calls_a_pass = len(calls)
        if len(calls) > 1 or self._has_unreached:
            from harness.observe.trained_calls import reached_from

            reached = reached_from(calls, outputs) if outputs else set(calls)
            self.calls, calls = [c for c in calls if c not in reached], [c for c in calls if c in reached]
            calls = [call for call in calls if call.module() is calls[0].module()]
        self.model, self._has_unreached = calls[0].module if calls else self.model, bool(self.calls)
        return calls

    def model_is_training(self) -> bool:
        return getattr(self.model(), "training", True)

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        self._progress.work += 1
        if self._refining:
            self._refine(module, args)
        elif not (this_thread.is_fetching or torch._C._is_tracing()):
            self._count(module, args, sys._getframe(1))
        if "token" in failed_probes:
            self.disarm()

    @probe("token")
    def _count(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> None:
        self._progress.is_after_model = False
        if not torch.is_grad_enabled():
            # Another model, beside one that is being trained, is a teacher or a target network.
            own = (model, model._modules.get("module")) if (model := self.model()) is not None else (module,)
            is_teacher = not any(module is each for each in own) and self.model_is_training()
            self._progress.enter("forward" if is_teacher and self._progress.phase != "eval" else "eval")
            self.seen_rows.update(*(first.shape[:1] for first in tensors.find(args[:1])))
            return
        given = tensors.find(args) or tensors.find(caller.f_locals.get("kwargs"))
        is_chained = bool(self.calls) and any(tensor.grad_fn for tensor in given)
        # One that goes on from a call, as a loss function does, is not looked into.
        info = None if is_chained and module is not self.model() else self._info(module)
        if info:
            # Activation checkpointing runs modules again, in the backward pass.
            self._progress.enter("backward" if self._progress.phase == "backward" else "forward")
            self.model = weakref.ref(module)
            if not (self._progress.steps_this_attempt or self.calls):
                self._on_model_call()
        if (self.calls or info) and not isinstance(module, torch.jit.ScriptModule):
            self.disarm()
            self._running, module._forward_hooks_always_called[HOOK_KEY] = module, True
            module._forward_hooks[HOOK_KEY] = self._after_hook
        if not (info and given):
            return
        self.calls.append(call := ModelCall(self.model, self._batches, is_chained, *_measure(given, info)))
        self.seen_rows.add(call.samples)
        if len(self.calls) > KEPT_INPUTS:
            self.calls[-KEPT_INPUTS].input = None
        del self.calls[:-MAX_CALLS]
        if (self._trials_left > 0 or self._embedding_differs) and info.embeds:
            _hooks[HOOK_KEY], self._refining = self._hook, True
            self._refine(module, args)

    def _after_forward(self) -> None:
        if not torch.compiler.is_compiling():
            for call in self.calls[-1:]:
                call.end = min(call.end, torch._C._autograd._get_sequence_nr())
            # The last pass's count tells which call is the last, so that a loop over a cell adds no marks.
            if len(self.calls) == self._calls_a_pass and self._progress.phase == "forward":
                _, self._progress.is_after_model = self._progress.clock.mark(), True
            self.arm()

    @probe("token")
    def _refine(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Frameworks hand the model a whole batch, from which it may cut inputs and targets."""
        if hasattr(type(module), "_opt_mod_attributes"):
            _hooks.pop(HOOK_KEY, None)
        elif isinstance(module, nn.Embedding) and args and self.calls and tensors.holds_tokens(args[0]):
            call, count = self.calls[-1], args[0].numel()
            # Positions are embedded too, but for one row only.
            if call.tokens is None or call.tokens // 2 < count <= call.tokens:
                self._embedding_differs |= call.tokens != count
                call.tokens = count
                _hooks.pop(HOOK_KEY, None)

    def _info(self, module: nn.Module) -> ModelInfo | None:
        """None for a module with nothing to train."""
        if id(module) not in self._infos and any(each.requires_grad for each in module.parameters()):
            parts = list(module.modules())
            attention = (part for part in parts if isinstance(part, nn.RNNBase | nn.MultiheadAttention))
            embeds = any(isinstance(part, nn.Embedding) for part in parts)
            width = next((part.in_features for part in parts if isinstance(part, nn.Linear)), None)
            self._infos[id(module)] = ModelInfo(embeds, any(not p.batch_first for p in attention), width)
            weakref.finalize(module, self._infos.pop, id(module))
        return self._infos.get(id(module))


def _measure(given: list[Tensor], info: ModelInfo) -> tuple[Tensor, int | None, int | None]:
    first, shape = given[0], given[0].shape
    # Integers after the first input may be a mask or a graph's edges, unless the model embeds something.
    tokens = next(map(Tensor.numel, filter(tensors.holds_tokens, given if info.embeds else given[:1])), None)
    # Where time may come first, the shape cannot say how many samples there are.
    rows = shape[0] if shape and not info.time_first else None
    return first, 1 if shape == (info.in_features,) and first.is_floating_point() else rows, tokens
