"""Keeps what is needed to run a step's calls of the model again.

As in `tokens`, one global hook waits for an outermost call, and is removed until that call returns. Uses
torch's private tables of hooks, `_pytree`, `_foreach_mul`, and the local `kwargs` of `Module._call_impl`.
"""

import dataclasses
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle, unserializable_hook

from harness import rng
from harness.observe.gpu.streams import is_capturing
from harness.observe.loader import this_thread
from harness.observe.nan.names import unwrapped
from harness.patching import probe, unless_forked

HOOK_KEY = -2
# Activations and gradients are kept up to this size in a step, so that the flag does not fill the GPU.
MAX_KEPT_BYTES = 128 << 20
# A larger buffer is a mask or a table of positions, which no forward pass changes.
MAX_BUFFER_SIZE = 1 << 16
# For a script that runs backward passes, and never steps.
MAX_CALLS = 4096
# Of the calls on one batch that no backward pass has followed yet.
MAX_PENDING = 8
# A forward hook that is pickled with a model without a trace of the harness.
DO_NOTHING: Any = nullcontext().__exit__
_hooks: dict[int, Any] = torch_module._global_forward_pre_hooks


@dataclass(eq=False)
class Call:
    """An outermost call of a module, with all that decided its result but the weights."""

    number: int
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The places among the inputs' tensors of those that have a gradient.
    needs_grad: list[bool]
    # By the id of the module that owns each, and its name there.
    buffers: dict[tuple[int, str], Tensor]
    # Of the modules whose classes are not torch's, since a forward pass may count its calls.
    attributes: list[tuple[nn.Module, dict[str, Any]]]
    random: rng.States
    gpu_random: Tensor | None
    autocast: dict[str, torch.dtype]
    is_training: bool
    # One that is set on the model itself, as Lightning sets its `training_step` for one call under DDP.
    forward: Any
    # By the place of each output: its largest value, and its gradient or else that gradient's largest size.
    peaks: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)
    hooks: list[RemovableHandle] = field(default_factory=list)
    # The backward pass that last reached it, as `which_pass` gives it.
    reached_in: Any = None


class CallRecorder:
    """A call belongs to its graph until a backward pass reaches it, so an evaluation's is freed with that."""

    def __init__(self, which_pass: Callable[[], Any]) -> None:
        self._which_pass, self._numbers, self._kept_bytes = which_pass, count(), 0
        self._reached: dict[int, Call] = {}
        # For a script that ends before its backward pass, and so frees the graph.
        self.pending: deque[Call] = deque(maxlen=MAX_PENDING)
        self._buffers: dict[int, list[tuple[weakref.ref[nn.Module], str]]] = {}
        self._own_classes: dict[int, list[weakref.ref[nn.Module]]] = {}
        self._hooked: Callable[[], nn.Module | None] = lambda: None
        self._hook = unless_forked(self._before_forward)
        # A fault here costs the second run of the batch, and neither the stop nor the job.
        self._begin_safely, self._end_safely = (probe("model call")(f) for f in (self._begin, self._end))
        self._keep_safely = probe("model call")(self._keep_gradient)

    def arm(self) -> None:
        _hooks[HOOK_KEY] = self._hook

    def disarm(self) -> None:
        _hooks.pop(HOOK_KEY, None)

    def peek(self) -> list[Call]:
        return [call for _, call in sorted(self._reached.items())]

    def take(self) -> list[Call]:
        """Those that a backward pass has reached since the last time, in the order in which they ran."""
        calls, self._reached, self._kept_bytes = self.peek(), {}, 0
        self.pending.clear()
        for call in calls:
            _release(call)
        return calls

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or this_thread.is_fetching:
            return
        # Activation checkpointing calls layers again in the backward pass.
        is_recomputed = torch._C._current_graph_task_id() >= 0
        is_traced = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
        if is_recomputed or is_traced or is_capturing() or isinstance(module, torch.jit.ScriptModule):
            return
        # The frame between is that of `unless_forked`.
        call = [self._begin_safely(module, args, sys._getframe(2).f_locals.get("kwargs") or {})]

        def after_forward(_: nn.Module, __: Any, output: Any) -> None:
            if call and not torch.compiler.is_compiling():
                module._forward_hooks_always_called.pop(HOOK_KEY, None)
                self._hooked = weakref.ref(module)
                if output is None:
                    # After an error, torch is iterating over the table itself, which must keep its keys.
                    module._forward_hooks[HOOK_KEY] = DO_NOTHING
                else:
                    self._unhook()
                self.arm()
                self._end_safely(call.pop(), output)

        self.disarm()
        self._unhook()
        module._forward_hooks[HOOK_KEY], module._forward_hooks_always_called[HOOK_KEY] = after_forward, True
        # Only the last hook of that iteration may remove itself, and that of `tokens` does.
        module._forward_hooks.move_to_end(HOOK_KEY, last=False)  # type: ignore[attr-defined]

    def _unhook(self) -> None:
        if (module := self._hooked()) is not None:
            module._forward_hooks.pop(HOOK_KEY, None)

    def _begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        needs_grad, copies = list[bool](), dict[int, Tensor]()

        def keep(tensor: Tensor) -> Tensor:
            """The script may load the next batch into the same memory."""
            needs_grad.append(tensor.requires_grad)
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach() if tensor.requires_grad else tensor.detach().clone()
            return copies[id(tensor)]

        if not self._has_room([each for each in tensors_in((args, kwargs)) if each.requires_grad]):
            return None
        args, kwargs = tree_map_only(Tensor, keep, (args, kwargs))
        gpu_random = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        autocast = {
            on: torch.get_autocast_dtype(on) for on in ("cpu", "cuda") if torch.is_autocast_enabled(on)
        }
        state = (
            self._copy_buffers(module),
            self._copy_attributes(module),
            rng.capture(),
            gpu_random,
            autocast,
            module.training,
        )
        forward = vars(unwrapped(module)).get("forward")
        return Call(next(self._numbers), module, args, kwargs, needs_grad, *state, forward)

    def _end(self, call: Call | None, output: Any) -> None:
        for place, tensor in enumerate(tensors_in(output)):
            if call and tensor.grad_fn and is_plain(tensor):
                call.peaks[place] = tensor.detach().amax()
                hook = unserializable_hook(partial(self._keep_safely, call, place))
                call.hooks.append(tensor.register_hook(hook))
        if call and call.peaks:
            self.pending.append(call)

    def _keep_gradient(self, call: Call, place: int, gradient: Tensor | None) -> None:
        if gradient is None or not is_plain(gradient):
            return
        gradient, earlier = gradient.detach(), call.gradients.get(place)
        kept = gradient if self._has_room([gradient]) else torch.linalg.vector_norm(gradient, torch.inf)
        call.gradients[place] = kept if earlier is None else earlier + kept
        call.reached_in, self._reached[call.number] = self._which_pass(), call
        if len(self._reached) > MAX_CALLS:
            _release(self._reached.pop(next(iter(self._reached))))

    def _has_room(self, tensors: list[Tensor]) -> bool:
        size = sum(tensor.nbytes for tensor in tensors if is_plain(tensor))
        fits = self._kept_bytes + size <= MAX_KEPT_BYTES
        self._kept_bytes += size * fits
        return fits

    def _copy_attributes(self, module: nn.Module) -> list[tuple[nn.Module, dict[str, Any]]]:
        if id(module) not in self._own_classes:
            own = (each for each in module.modules() if not type(each).__module__.startswith("torch."))
            self._own_classes[id(module)] = [*map(weakref.ref, own)]
            weakref.finalize(module, self._own_classes.pop, id(module))
        owners = (reference() for reference in self._own_classes[id(module)])
        return [(owner, vars(owner).copy()) for owner in owners if owner is not None]

    def _copy_buffers(self, module: nn.Module) -> dict[tuple[int, str], Tensor]:
        """A forward pass that is not finite spoils BatchNorm's statistics."""
        if id(module) not in self._buffers:
            owners = module.modules()
            self._buffers[id(module)] = [
                (weakref.ref(each), name) for each in owners for name in each._buffers
            ]
            weakref.finalize(module, self._buffers.pop, id(module))
        by_type: defaultdict[torch.dtype, dict[tuple[int, str], Tensor]] = defaultdict(dict)
        for reference, name in self._buffers[id(module)]:
            buffer = None if (owner := reference()) is None else owner._buffers.get(name)
            if type(buffer) is Tensor and (buffer.dtype == torch.int64 or is_plain(buffer)):
                by_type[buffer.dtype] |= (
                    {(id(owner), name): buffer} if buffer.numel() <= MAX_BUFFER_SIZE else {}
                )
        copies: dict[tuple[int, str], Tensor] = {}
        with torch.no_grad():
            for group in filter(None, by_type.values()):
                copies.update(zip(group, torch._foreach_mul([*group.values()], 1), strict=True))
        return copies


def _release(call: Call) -> None:
    """A script that keeps its losses keeps their graphs, which must not keep the calls."""
    while call.hooks:
        call.hooks.pop().remove()


def is_plain(tensor: Tensor) -> bool:
    """It holds floating-point numbers, all on this rank, and every operator takes it."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    is_float = is_dense and tensor.is_floating_point() and tensor.element_size() > 1
    return is_float and not (tensor.is_nested or tensor.is_meta) and tensor.numel() > 0


def tensors_in(value: Any) -> Iterator[Tensor]:
    """All of them, in any nest of lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)
    elif dataclasses.is_dataclass(value) and not isinstance(value, nn.Module | type):
        yield from tensors_in([getattr(value, each.name, None) for each in dataclasses.fields(value)])
