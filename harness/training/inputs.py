"""Counts the tokens and samples that enter the model.

A lasting module hook would slow every layer, make torch.compile recompile and be pickled with the model.
So one global hook is armed before a forward pass and takes itself off at the model's first call,
until that call returns.

Leans on `torch.nn.modules.module._global_forward_pre_hooks`, where a fixed key keeps compiled code valid,
on `Module._call_impl` holding the call's keywords in a local named `kwargs`, on `torch._C._is_tracing`, and
on `_opt_mod_attributes`, which marks a compiled module.
"""

import sys
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from harness.context import Progress
from harness.training import batches

HOOK_KEY = -1
TRIAL_PASSES = 8
_hooks: dict[int, Any] = torch_module._global_forward_pre_hooks


@dataclass(frozen=True, slots=True)
class Kind:
    trained: bool
    embeds: bool
    compiled: bool
    time_first: bool


@dataclass(slots=True)
class Call:
    """One forward pass of the model."""

    input: Tensor
    samples: int | None
    tokens: int | None


class Inputs:
    def __init__(self, progress: Progress, fetching: Any) -> None:
        self._progress, self._fetching = progress, fetching
        self._kinds: weakref.WeakKeyDictionary[nn.Module, Kind] = weakref.WeakKeyDictionary()
        self.calls: list[Call] = []
        self.root: Callable[[], nn.Module | None] = lambda: None
        self._root_kind: Kind
        self.on_first_call: Any = None
        # The model has been called, and its first embedding may yet give a truer count.
        self._refining = False
        self._counted = False
        # The model has returned, and may be called again before the backward pass.
        self._returned = False
        self._on_return: RemovableHandle | None = None
        self._hook = self._before_forward
        # Watching past the model's first call costs time, so it goes on only where it has found something.
        self._takes_left = TRIAL_PASSES
        self._embedding_differs = self._called_again = False
        warnings.filterwarnings(
            "ignore", message=r"Using `torch.compile\(module\)` when there are global hooks"
        )

    def arm(self) -> None:
        self._refining = self._counted = self._returned = False
        _hooks[HOOK_KEY] = self._hook

    def disarm(self) -> None:
        _hooks.pop(HOOK_KEY, None)

    def take(self) -> list[Call]:
        if self._on_return is not None:
            self._stop_awaiting_return()
        calls, self.calls = self.calls, []
        self._takes_left -= 1
        return calls

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        if self._refining:
            self._refine(module, args)
            return
        progress = self._progress
        progress.work += 1
        if self._fetching.fetching or torch._C._is_tracing():
            return
        if not torch.is_grad_enabled():
            progress.phase = "eval"
            return
        # A model in eval mode may be training or not, so it is counted once and the watch goes on.
        if (self._counted and not module.training) or not (kind := self._kind(module)).trained:
            return
        if self._returned and module is not self.root():
            self.disarm()
            return
        progress.phase = "forward"
        given = batches.tensors(args) or batches.tensors(sys._getframe(1).f_locals.get("kwargs"))
        if self._counted:
            self.calls = self.calls[:-1]
        if given:
            self.calls.append(_measure(given, kind))
        self.root, self._root_kind, self._counted = weakref.ref(module), kind, bool(given)
        if self.on_first_call:
            self.on_first_call()
        trial = self._takes_left > 0
        self._called_again |= self._returned
        if (trial or self._called_again) and given and self.calls[-1].tokens and module.training:
            self._stop_awaiting_return()
            if not isinstance(module, torch.jit.ScriptModule):
                self._on_return = module.register_forward_hook(self._after_forward)
        if (trial or self._embedding_differs) and kind.embeds and given and not kind.compiled:
            self._refining = module.training
            if isinstance(module, nn.Embedding):
                self._refine(module, args)
        elif module.training:
            self.disarm()

    def _after_forward(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._stop_awaiting_return()
            self.arm()
            self._returned = True

    def _stop_awaiting_return(self) -> None:
        if self._on_return is not None:
            self._on_return.remove()
            self._on_return = None

    def _refine(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Frameworks hand the model a whole batch, from which it may cut inputs and targets."""
        self._progress.work += 1
        if hasattr(type(module), "_opt_mod_attributes"):
            self.disarm()
        elif isinstance(module, nn.Embedding) and args and self.calls and batches.holds_tokens(args[0]):
            call, count = self.calls[-1], args[0].numel()
            # Positions are embedded too, but for one row only.
            if call.tokens is None or call.tokens // 2 < count <= call.tokens:
                self._embedding_differs |= call.tokens != count
                call.tokens = count
                self.disarm()

    def _kind(self, module: nn.Module) -> Kind:
        if module is self.root():
            return self._root_kind
        if type(module).__hash__ is None:
            return _examine(module)
        if (kind := self._kinds.get(module)) is None:
            kind = _examine(module)
            if kind.trained:
                self._kinds[module] = kind
        return kind


def _examine(module: nn.Module) -> Kind:
    parts = list(module.modules())
    attention = (part for part in parts if isinstance(part, nn.RNNBase | nn.MultiheadAttention))
    return Kind(
        trained=any(parameter.requires_grad for parameter in module.parameters()),
        embeds=any(isinstance(part, nn.Embedding) for part in parts),
        compiled=hasattr(type(module), "_opt_mod_attributes"),
        time_first=any(not part.batch_first for part in attention),
    )


def _measure(given: list[Tensor], kind: Kind) -> Call:
    first = given[0]
    # Integers after the first input may be a mask or a graph's edges, unless the model embeds something.
    tokens = None
    for tensor in given if kind.embeds else given[:1]:
        if batches.holds_tokens(tensor):
            tokens = tensor.numel()
            break
    # Where time may come first, the shape cannot say how many samples there are.
    return Call(first, first.shape[0] if first.ndim and not kind.time_first else None, tokens)
