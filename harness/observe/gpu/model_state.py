"""Measures the weights, gradients and optimizer state that a process holds on a GPU.

Nothing is hooked for this. Modules and optimizers are found among Python's objects, so a teacher, a copy for
averaging and a model that is still being built count too. Uses torch's private `Module._parameters`,
`_buffers` and `_apply`, a storage's `_cdata`, `_C._has_storage`, `_C.TensorBase` and
`_C.DisableTorchFunction`.
"""

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness import frames
from harness.observe.instances import instances_of

# How many tensors of a parameter's size an optimizer keeps. With any other, the estimate is too low.
STATE_COPIES = {"Adagrad": 1, "RMSprop": 1} | dict.fromkeys(("Adam", "AdamW", "Adamax", "NAdam", "RAdam"), 2)
# Where DeepSpeed's optimizers keep their shards of the gradients.
ZERO_GRADIENTS = ("averaged_gradients", "grad_partitions_flat_buffer", "grad_partitions_flat_buffers")


@dataclass(frozen=True)
class ModelState:
    """Bytes on one GPU. `to_come` estimates what a first step adds to them."""

    weights: int
    gradients: int
    optimizer: int
    to_come: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


class StateFinder:
    """Keeps only weak references, and none to a tensor, which `torch.utils.swap_tensors` would refuse."""

    def __init__(self) -> None:
        self._owners: list[weakref.ref[Any]] = []
        # Those that have stepped, for a script that has hidden its objects with `gc.freeze`.
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()

    def search(self) -> None:
        zero = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "ZeROOptimizer", Optimizer)
        self._owners = [weakref.ref(each) for each in instances_of(nn.Module, Optimizer, zero)]

    def measure(self, device: torch.device) -> ModelState:
        owners = [owner for reference in self._owners if (owner := reference()) is not None]
        modules = [vars(each) for each in owners if isinstance(each, nn.Module)]
        others = {**self.optimizers, **{id(each): each for each in owners if not isinstance(each, nn.Module)}}
        with torch._C.DisableTorchFunction():
            return _measure(modules, list(others.values()), device)


def _measure(modules: list[dict[str, Any]], optimizers: list[Any], device: torch.device) -> ModelState:
    """Attributes are read from `vars`, since an object may be half built, or forward them to another."""
    counted: set[int] = set()

    def size(*held: Any) -> int:
        storages = {storage._cdata: storage.nbytes() for storage in _storages(held, device)}
        new = storages.keys() - counted
        counted.update(new)
        return sum(storages[key] for key in new)

    parameters = [p for each in modules for p in each.get("_parameters", {}).values() if p is not None]
    buffers = [buffer for each in modules for buffer in each.get("_buffers", {}).values()]
    trained = {id(p): p for each in optimizers for group in _groups(each) for p in group["params"]}
    # Mixed precision gives the optimizer plain copies in place of the model's parameters.
    has_copies = any(p.requires_grad and id(p) not in trained for p in parameters)
    parameters += [p for p in trained.values() if isinstance(p, nn.Parameter) or not has_copies]
    # ZeRO-3 keeps a parameter's shard beside it, and Megatron its gradient.
    weights = size(parameters, buffers, [vars(p).get("ds_tensor") for p in parameters])
    gradients = size(
        [(_gradient(p), vars(p).get("main_grad")) for p in (*parameters, *trained.values()) if p.is_leaf],
        [vars(each).get(name) for each in optimizers for name in ZERO_GRADIENTS],
    )
    # Between steps, ZeRO-3 leaves its copies of the weights only as the keys of the state.
    state = size(trained, [list(vars(each).get("state", {}).items()) for each in optimizers])
    to_come = _first_step_adds(optimizers, device) + _not_yet_moved()
    return ModelState(weights, gradients, state, to_come)


def _first_step_adds(optimizers: list[Any], device: torch.device) -> int:
    """By parameter, since several optimizers may have been made for one."""
    adds: dict[int, int] = {}
    for optimizer in optimizers:
        state = vars(optimizer).get("state", {})
        for group in _groups(optimizer):
            copies = STATE_COPIES.get(type(optimizer).__name__, 0) + bool(group.get("momentum"))
            # bitsandbytes gives the same names to optimizers with far less state.
            copies *= type(optimizer).__module__.startswith("torch.")
            for p in (p for p in group["params"] if p.requires_grad and p.is_leaf):
                held = sum(part.nbytes for part in _plain_tensors(p) if part.device == device)
                # Adam makes its state one parameter after another, and may have run out among them.
                missing = held * ((_gradient(p) is None) + (0 if state.get(p) else copies))
                adds[id(p)] = min(missing, adds.get(id(p), missing))
    return sum(adds.values())


def _not_yet_moved() -> int:
    """Within `model.to(...)`: the weights that are still on the host, in the model's narrowest type."""
    callers = frames.callers_in(nn.Module.__module__)
    models = [frame.f_locals["self"] for frame in callers if frame.f_code.co_name == "_apply"]
    weights = [p for model in models[-1:] for p in model.parameters()]
    width = min((p.element_size() for p in weights), default=0)
    return width * sum(part.numel() for p in weights for part in _plain_tensors(p) if not part.is_cuda)


def _gradient(parameter: Tensor) -> Any:
    """Past `Parameter.grad`, whose reading would average the gradients that are being accumulated."""
    return vars(torch._C.TensorBase)["grad"].__get__(parameter)


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    return list(vars(optimizer).get("param_groups", ()))


def _storages(held: Any, device: torch.device) -> Iterator[Any]:
    storages = (tensor.untyped_storage() for tensor in _plain_tensors(held))
    return (storage for storage in storages if storage.device == device)


def _plain_tensors(held: Any) -> Iterator[Tensor]:
    """Those in any nest of lists and dictionaries. A DTensor gives its local shard."""
    if isinstance(held, dict | list | tuple):
        for part in list(held.values() if isinstance(held, dict) else held):
            yield from _plain_tensors(part)
    elif hasattr(type(held), "__tensor_flatten__"):
        yield from _plain_tensors([getattr(held, name) for name in held.__tensor_flatten__()[0]])
    elif isinstance(held, Tensor) and _has_own_memory(held):
        yield held


def _has_own_memory(tensor: Tensor) -> bool:
    """Not a sparse, lazy or fake tensor, nor one that only wraps another, as under `torch.func`."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper or nn.parameter.is_lazy(tensor)) and torch._C._has_storage(tensor)
