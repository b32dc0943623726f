"""Counts the tokens and samples that enter the model.

A permanent module hook would slow every layer, make torch.compile recompile and be pickled with the model.
So one global hook is registered before a forward pass, and is removed from the model's first call until
that call returns.

Uses torch's private `_global_forward_pre_hooks`, where a fixed key keeps compiled code valid, the local
`kwargs` of `Module._call_impl`, `torch._C._is_tracing`, and `_opt_mod_attributes` of a compiled module.
"""

import sys
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from harness.observe import tensors
from harness.observe.loader import this_thread
from harness.observe.recorder import Progress
from harness.patching import failed_probes, probe

HOOK_KEY = -1
TRIAL_PASSES = 8
_hooks: dict[int, Any] = torch_module._global_forward_pre_hooks


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a module is made of, as far as counting its inputs goes."""

    trained: bool
    embeds: bool
    compiled: bool
    time_first: bool


@dataclass(slots=True)
class ModelCall:
    """One forward pass of the model."""

    input: Tensor
    samples: int | None
    tokens: int | None


class TokenProbe:
    """Collects the calls of the model since the last backward pass."""

    def __init__(self, progress: Progress, on_model_call: Callable[[], None]) -> None:
        self._progress, self._on_model_call = progress, on_model_call
        # By id, since a module that is a dataclass has no hash.
        self._infos: dict[int, ModelInfo] = {}
        self._calls: list[ModelCall] = []
        self.model: Callable[[], nn.Module | None] = lambda: None
        # The model has been called, and its first embedding may yet give a truer count.
        self._refining = self._counted = False
        # The model has returned, and may be called again before the backward pass.
        self._returned = False
        self._on_return: RemovableHandle | None = None
        self._hook = self._before_forward
        # Watching past the model's first call costs time, so it goes on only where it has found something.
        self._trials_left = TRIAL_PASSES
        self._embedding_differs = self._called_again = False
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

    def arm(self) -> None:
        self._refining = self._counted = self._returned = False
        _hooks[HOOK_KEY] = self._hook

    def disarm(self) -> None:
        _hooks.pop(HOOK_KEY, None)

    def take(self) -> list[ModelCall]:
        self._stop_awaiting_return()
        calls, self._calls = self._calls, []
        self._trials_left -= 1
        return calls

    def model_is_training(self) -> bool:
        return getattr(self.model(), "training", True)

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        self._progress.work += 1
        if self._refining:
            self._refine(module, args)
        elif this_thread.is_fetching or torch._C._is_tracing():
            return
        elif not torch.is_grad_enabled():
            self._progress.phase = "eval"
            return
        else:
            self._count(module, args, sys._getframe(1))
        if "token" in failed_probes:
            self.disarm()

    @probe("token")
    def _count(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> None:
        # A model in eval mode may be training or not, so it is counted once and the hook stays.
        if (self._counted and not module.training) or not (info := self._info(module)).trained:
            return
        if self._returned and module is not self.model():
            self.disarm()
            return
        self._progress.phase = "forward"
        given = tensors.find(args) or tensors.find(caller.f_locals.get("kwargs"))
        if self._counted:
            self._calls = self._calls[:-1]
        if given:
            self._calls.append(_measure(given, info))
        self.model, self._counted = weakref.ref(module), bool(given)
        if not self._progress.steps_this_attempt:
            self._on_model_call()
        trial = self._trials_left > 0
        self._called_again |= self._returned
        if (trial or self._called_again) and given and self._calls[-1].tokens and module.training:
            self._stop_awaiting_return()
            if not isinstance(module, torch.jit.ScriptModule):
                self._on_return = module.register_forward_hook(self._after_forward)
        if (trial or self._embedding_differs) and info.embeds and given and not info.compiled:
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

    @probe("token")
    def _refine(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Frameworks hand the model a whole batch, from which it may cut inputs and targets."""
        if hasattr(type(module), "_opt_mod_attributes"):
            self.disarm()
        elif isinstance(module, nn.Embedding) and args and self._calls and tensors.holds_tokens(args[0]):
            call, count = self._calls[-1], args[0].numel()
            # Positions are embedded too, but for one row only.
            if call.tokens is None or call.tokens // 2 < count <= call.tokens:
                self._embedding_differs |= call.tokens != count
                call.tokens = count
                self.disarm()

    def _info(self, module: nn.Module) -> ModelInfo:
        info = self._infos.get(id(module)) or _examine(module)
        if info.trained and id(module) not in self._infos:
            self._infos[id(module)] = info
            weakref.finalize(module, self._infos.pop, id(module))
        return info


def _examine(module: nn.Module) -> ModelInfo:
    parts = list(module.modules())
    attention = (part for part in parts if isinstance(part, nn.RNNBase | nn.MultiheadAttention))
    return ModelInfo(
        trained=any(parameter.requires_grad for parameter in module.parameters()),
        embeds=any(isinstance(part, nn.Embedding) for part in parts),
        compiled=hasattr(type(module), "_opt_mod_attributes"),
        time_first=any(not part.batch_first for part in attention),
    )


def _measure(given: list[Tensor], info: ModelInfo) -> ModelCall:
    first = given[0]
    # Integers after the first input may be a mask or a graph's edges, unless the model embeds something.
    tokens = next((t.numel() for t in (given if info.embeds else given[:1]) if tensors.holds_tokens(t)), None)
    # Where time may come first, the shape cannot say how many samples there are.
    return ModelCall(first, first.shape[0] if first.ndim and not info.time_first else None, tokens)
