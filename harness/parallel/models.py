"""Finds what the script trains, without putting a hook on any module."""

import gc
import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from harness.observe.autograd_graph import nodes_behind
from harness.observe.instances import instances_of, live_modules
from harness.parallel.deferred import is_due
from harness.tensors import parameters_of


class Models:
    """The script's live optimizers, and the modules that hold their parameters."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._roots: list[weakref.ref[nn.Module]] = []
        self._searched: set[int] = set()
        self.has_had_optimizer = self._has_new_optimizer = self._awaits_pass = False
        # What backward passes reach outside the optimizers, and the script may update by hand.
        self.manual: list[Tensor] = []
        # Tensors that need gradients and are older than this step. A batch's own, as in an attack, are not.
        self._lasting: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._reached: list[weakref.ref[Tensor]] = []
        # The steps since the last new optimizer, and whether the graph of this one is searched.
        self._steps, self.is_searching = 0, True

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers[id(optimizer)] = optimizer
        self._searched, self.manual, self._steps, self.is_searching = set(), [], 0, True
        self.has_had_optimizer = self._has_new_optimizer = self._awaits_pass = True
        self._note_lasting()

    def before_pass(self) -> None:
        """A new epoch may begin to train something."""
        self.is_searching = True
        if self._awaits_pass or not (self.has_had_optimizer or self.manual):
            self._awaits_pass = False
            self._note_lasting()

    def after_step(self) -> None:
        self._lasting.update((id(tensor), tensor) for ref in self._reached if (tensor := ref()) is not None)
        self._steps, self._reached = self._steps + 1, []
        self.is_searching = is_due(self._steps + 1)

    def find_manual(self, outputs: list[Tensor], inputs: list[Tensor], known: list[Tensor]) -> None:
        ids, shapes = set(map(id, known)), {tensor.shape for tensor in inputs}
        leaves = (node.variable for node in nodes_behind(outputs) if hasattr(node, "variable"))
        reached = [leaf for leaf in leaves if id(leaf) not in ids]
        reached = [leaf for leaf in reached if isinstance(leaf, nn.Parameter) or leaf.shape not in shapes]
        self._reached += map(weakref.ref, reached)
        is_bare = not (self.has_had_optimizer or self.manual)
        new = [t for t in reached if id(t) in self._lasting or (is_bare and isinstance(t, nn.Parameter))]
        if new := [tensor for tensor in new if id(tensor) not in self._copies]:
            self.manual += new
            self._drop_copies()

    def _drop_copies(self) -> None:
        """A target network or a teacher is given gradients if it is not detached, and never uses them."""
        optimized, roots = set(map(id, self.optimized())), self.roots()
        outside = [root for root in roots if optimized.isdisjoint(map(id, root.parameters()))]
        builds = [_build(root) for root in roots if root not in outside]
        self._copies.update(
            (id(p), p) for root in outside if _build(root) in builds for p in root.parameters()
        )
        self.manual, self._searched = [t for t in self.manual if id(t) not in self._copies], set()

    def _note_lasting(self) -> None:
        tensors = instances_of(Tensor)
        self._lasting.update((id(each), each) for each in tensors if each.requires_grad and each.is_leaf)

    def knows(self, optimizer: Optimizer) -> bool:
        return id(optimizer) in self._optimizers

    def drop_replaced_optimizers(self) -> None:
        """Before a backward pass. A replaced optimizer must not linger on some ranks and not on others."""
        if self._has_new_optimizer and len(self._optimizers) > 1:
            gc.collect()
        self._has_new_optimizer = False

    def optimized(self) -> list[Tensor]:
        return [p for optimizer in self._optimizers.values() for p in parameters_of(optimizer)]

    def trained(self) -> list[Tensor]:
        return self.optimized() + self.manual

    def roots(self) -> list[nn.Module]:
        """The outermost modules around the trained parameters, in an order that all ranks share."""
        self._search(self.trained())
        return [root for ref in self._roots if (root := ref()) is not None]

    def training(self) -> bool:
        roots = self.roots()
        return not roots or any(root.training for root in roots)

    def _search(self, parameters: Sequence[Tensor]) -> None:
        """A parameter does not know its module, so this walks the heap, once for each new parameter."""
        order = {id(p): i for i, p in enumerate(parameters)}
        if self._searched.issuperset(order):
            return
        self._searched = set(order)
        modules = live_modules()
        inner = {id(child) for module in modules for child in module.children()}
        found = {}
        for module in modules:
            own = [] if id(module) in inner else list(module.parameters())
            if places := [order[id(p)] for p in own if id(p) in order]:
                # Wrappers of one model, such as torch.compile's, count once.
                found[min(places), -len(own)] = module
        self._roots = [weakref.ref(found[key]) for key in sorted(found)]


def _build(module: nn.Module) -> list[object]:
    return [type(module), *(parameter.shape for parameter in module.parameters())]


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())
