"""Finds the script's own model around a module, and each module's name in it."""

import gc
from collections.abc import Iterable

from torch import Tensor, nn

# For each class that only wraps a model, the attribute that holds it.
WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "_FabricModule": "_forward_module",
}
# What torch.compile, FSDP and activation checkpointing put into the names of the layers that they wrap.
INSERTED = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def unwrapped(module: nn.Module) -> nn.Module:
    inside = next(
        (WRAPPERS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in WRAPPERS), None
    )
    return module if inside is None else unwrapped(getattr(module, inside))


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in INSERTED)


class Models:
    """All of the process's modules, since a script may call a model's parts and never the model."""

    def __init__(self, trained: Iterable[Tensor]) -> None:
        self._trained = set(map(id, trained))
        self._all = [m for m in gc.get_objects() if issubclass(type(m), nn.Module) and "_modules" in vars(m)]
        self._parents: dict[int, list[nn.Module]] = {}
        for parent in self._all:
            for child in parent.children():
                self._parents.setdefault(id(child), []).append(parent)

    def around(self, module: nn.Module) -> nn.Module:
        """The smallest that holds it and the most trained parameters, and so no moving average's wrapper."""
        holders, seen = [module], {id(module)}
        for holder in holders:
            holders += (parent for parent in self._parents.get(id(holder), ()) if id(parent) not in seen)
            seen.update(map(id, holders))

        def merit(model: nn.Module) -> tuple[int, bool, int]:
            trained = len(self._trained.intersection(map(id, model.parameters())))
            return trained, hasattr(type(model), "training_step"), -sum(1 for _ in model.modules())

        # A list that the script has made of its models is none itself.
        models = [unwrapped(each) for each in holders if not isinstance(each, nn.ModuleList | nn.ModuleDict)]
        return max(models or [module], key=merit)

    def trained(self) -> nn.Module | None:
        owners = (
            each for each in self._all if not self._trained.isdisjoint(map(id, each._parameters.values()))
        )
        return next(map(self.around, owners), None)

    def name_of(self, module: nn.Module, called: nn.Module) -> str | None:
        """For a module inside one that the script has called. None for a loss function outside any model."""
        model, module = self.around(called), unwrapped(module)
        names = (name for name, each in model.named_modules() if each is module)
        return None if next(model.parameters(), None) is None else next(map(plain_name, names), None)
