"""Finds the script's own model around a module, and each module's name in it."""

import sys
from collections.abc import Iterable

from torch import Tensor, nn

from harness import frames
from harness.observe.instances import live_modules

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
        self._all = live_modules()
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
        """For a module inside one that the script has called. None for one that no module holds."""
        model, module = self.around(called), unwrapped(module)
        names = (name for name, each in model.named_modules() if each is module)
        return next(map(plain_name, names), None)

    def of_calls(self, called: Iterable[nn.Module]) -> list[nn.Module]:
        """The separate objects with weights that a step has used, largest first."""
        models = {id(model): model for model in map(self.around, {id(m): m for m in called}.values())}
        return sorted(filter(size_of, models.values()), key=size_of, reverse=True)


def size_of(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())


def variable_of(model: nn.Module) -> str:
    """The name by which the script knows it, or else that of its class."""
    own = (frame for frame in frames.callers() if frames.is_script(frame.f_code.co_filename))
    scopes = [*(dict(frame.f_locals) for frame in own), vars(sys.modules["__main__"])]
    # A trainer class keeps its modules as attributes.
    scopes += [getattr(scope.get("self"), "__dict__", {}) for scope in scopes]
    modules = ((name, each) for s in scopes for name, each in s.items() if issubclass(type(each), nn.Module))
    names = (name for name, each in modules if unwrapped(each) is model and name != "self")
    return next(names, type(model).__name__)
