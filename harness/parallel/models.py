"""Finds what the script trains, without putting a hook on any module."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


class Models:
    """The script's live optimizers, and the modules that hold their parameters."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._roots: list[weakref.ref[nn.Module]] = []
        self._searched: set[int] = set()
        self.has_had_optimizer = self._has_new_optimizer = False

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers[id(optimizer)] = optimizer
        self._searched = set()
        self.has_had_optimizer = self._has_new_optimizer = True

    def knows(self, optimizer: Optimizer) -> bool:
        return id(optimizer) in self._optimizers

    def drop_replaced_optimizers(self) -> None:
        """Before a backward pass. A replaced optimizer must not linger on some ranks and not on others."""
        if self._has_new_optimizer and len(self._optimizers) > 1:
            gc.collect()
        self._has_new_optimizer = False

    def optimized(self) -> list[Tensor]:
        return [p for optimizer in self._optimizers.values() for p in parameters_of(optimizer)]

    def roots(self) -> list[nn.Module]:
        """The outermost modules around the trained parameters, in an order that all ranks share."""
        self.search(self.optimized())
        return [root for ref in self._roots if (root := ref()) is not None]

    def training(self) -> bool:
        roots = self.roots()
        return not roots or any(root.training for root in roots)

    def search(self, parameters: Sequence[Tensor]) -> None:
        """A parameter does not know its module, so this walks the heap, once for each new parameter."""
        order = {id(p): i for i, p in enumerate(parameters)}
        if self._searched.issuperset(order):
            return
        self._searched = set(order)
        modules = [m for m in gc.get_objects() if issubclass(type(m), nn.Module) and "_modules" in vars(m)]
        inner = {id(child) for module in modules for child in module.children()}
        found = {}
        for module in modules:
            own = [] if id(module) in inner else list(module.parameters())
            if places := [order[id(p)] for p in own if id(p) in order]:
                # Wrappers of one model, such as torch.compile's, count once.
                found[min(places), -len(own)] = module
        self._roots = [weakref.ref(found[key]) for key in sorted(found)]


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (p for group in optimizer.param_groups for p in group["params"])


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def leaves(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The tensors into which a backward pass from these would accumulate."""
    nodes: list[Any] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if hasattr(node, "variable")]
