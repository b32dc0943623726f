"""Takes the state of the objects that `harness.resume` was given, and puts it back."""

import copy
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from harness.errors import Refusal
from harness.sharded import is_deepspeed, is_fsdp1, is_zero_redundancy
from harness.tensors import parameters_of

# The keys and indices that lead to a value, from the part's name on.
KeyPath = tuple[Any, ...]
# What DDP and torch.compile put into a module's keys. A script may wrap its model only on several ranks.
WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")


class Parts:
    """The objects by name. Where state is sharded, all ranks must make each call."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self.objects = objects
        self._fsdp1_owners = {
            name: self._fsdp1_owner(name, part)
            for name, part in objects.items()
            if isinstance(part, Optimizer) and is_fsdp1(part)
        }
        for name in (name for name, part in objects.items() if is_deepspeed(part)):
            raise Refusal(
                f"{name} is DeepSpeed's, whose partitions torch.distributed.checkpoint cannot save. "
                "Use the engine's save_checkpoint and load_checkpoint."
            )

    def state(self, name: str) -> Any:
        part = self.objects[name]
        if is_fsdp1(part):
            from torch.distributed.checkpoint import state_dict as by_name

            if owner := self._fsdp1_owners.get(name):
                return by_name.get_optimizer_state_dict(owner, part)
            return by_name.get_model_state_dict(part)
        if is_zero_redundancy(part):
            part.consolidate_state_dict(to=0)
            return part.state_dict() if part.global_rank == 0 else {}
        return part.state_dict()

    def load(self, name: str, saved: Any) -> None:
        part = self.objects[name]
        if is_fsdp1(part):
            from torch.distributed.checkpoint import state_dict as by_name

            if owner := self._fsdp1_owners.get(name):
                by_name.set_optimizer_state_dict(owner, part, saved)
            else:
                by_name.set_model_state_dict(part, saved)
        else:
            part.load_state_dict(_with_keys_of(part, saved) if isinstance(part, nn.Module) else saved)

    def counterparts(self, name: str) -> Callable[[KeyPath], Tensor | None]:
        """For a saved tensor, the one in this job that shows how it is to be sharded."""
        part = self.objects[name]
        # A new optimizer has no state yet, and shards it as its parameters are.
        if isinstance(part, Optimizer) and name not in self._fsdp1_owners:
            parameters = dict(enumerate(parameters_of(part)))
            return lambda path: parameters.get(path[2]) if path[1:2] == ("state",) else None
        exact = tensors_in(self.state(name), name)
        bare = {_unwrapped(path): tensor for path, tensor in exact.items()}
        return lambda path: exact.get(path, bare.get(_unwrapped(path)))

    def _fsdp1_owner(self, name: str, optimizer: Optimizer) -> nn.Module:
        wanted = set(parameters_of(optimizer))
        for part in self.objects.values():
            if isinstance(part, nn.Module) and wanted <= set(part.parameters()):
                return part
        raise Refusal(
            f"{name} trains FSDP's flat parameters, which only their model can take apart. "
            "Give harness.resume that model too."
        )


def named_parameters(part: object) -> dict[str, Tensor]:
    if isinstance(part, Optimizer):
        return {f"parameter {index}": parameter for index, parameter in enumerate(parameters_of(part))}
    return dict(part.named_parameters()) if isinstance(part, nn.Module) else {}


def map_tensors(state: Any, change: Callable[[KeyPath, Tensor], Any], *path: Any) -> Any:
    """A copy of nested dicts, lists and tuples, with each tensor changed."""
    if isinstance(state, Tensor):
        return change(path, state)
    if isinstance(state, dict):
        changed = copy.copy(state)  # A module's state has its versions in an attribute.
        for key, value in state.items():
            changed[key] = map_tensors(value, change, *path, key)
        return changed
    if type(state) in (list, tuple):
        return type(state)(map_tensors(value, change, *path, index) for index, value in enumerate(state))
    return state


def tensors_in(state: Any, *path: Any) -> dict[KeyPath, Tensor]:
    found: dict[KeyPath, Tensor] = {}
    map_tensors(state, found.setdefault, *path)
    return found


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _unwrapped(path: KeyPath) -> str:
    return WRAPPERS.sub("", dotted(path[1:]))


def _with_keys_of(module: nn.Module, saved: dict[str, Any]) -> dict[str, Any]:
    own = module.state_dict().keys()
    bare = {WRAPPERS.sub("", key): key for key in own}
    if own == saved.keys() or bare.keys() != {WRAPPERS.sub("", key) for key in saved}:
        return saved
    return {bare[WRAPPERS.sub("", key)]: value for key, value in saved.items()}
