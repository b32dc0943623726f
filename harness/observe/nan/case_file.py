"""Saves a step's batch and weights as plain tensors and containers, which `torch.load` takes by default."""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.observe.nan.calls import Call
from harness.observe.nan.names import Models, plain_name, variable_of
from harness.observe.nan.origin import holds_shards
from harness.observe.nan.repeat import buffers_before


def content(models: Models, calls: list[Call], call: Call | None) -> dict[str, Any]:
    """The keys that docs/nan.md lists for the models and for the call at fault."""
    used = models.of_calls(each.module for each in calls)
    call = call or next((each for each in calls if used and models.around(each.module) is used[0]), None)
    model = models.around(call.module) if call else models.trained()
    saved: dict[str, Any] = {"model": None, "object": None}
    if model is not None:
        saved = {"model": _weights(model, [call] if call else []), "object": variable_of(model)}
    saved["others"] = {variable_of(each): _weights(each, calls) for each in used if each is not model}
    if call:
        saved |= {
            "called": models.name_of(call.module, call.module),
            "args": call.args,
            "kwargs": call.kwargs,
        }
        saved["rng_state"] = torch.frombuffer(bytearray(call.random["torch"]), dtype=torch.uint8)
        saved |= {"cuda_rng_state": call.gpu_random, "autocast": call.autocast}
        saved["output_gradients"] = call.gradients
    return saved


def _weights(model: nn.Module, calls: list[Call]) -> dict[str, Any] | None:
    """With the buffers from before the first of the calls. A sharded model's are left out."""
    if holds_shards(model):
        return None
    buffers = (pair for call in reversed(calls) for pair in buffers_before(call, model).items())
    before = {plain_name(name): each for name, each in buffers}
    return {plain_name(name): before.get(plain_name(name), each) for name, each in model.state_dict().items()}


def write(path: Path, saved: dict[str, Any]) -> None:
    try:
        with path.open("wb") as file:
            # Past the harness's own `torch.save`. A file with no name is not logged as a checkpoint.
            inspect.unwrap(torch.save)(_plain(saved), _Nameless(file))
    except BaseException:
        path.unlink(missing_ok=True)
        raise


class _Nameless:
    """An open file that does not tell its name."""

    def __init__(self, file: Any) -> None:
        self.write, self.flush = file.write, file.flush


def _plain(value: Any) -> Any:
    """On the CPU. An object that `torch.load` would refuse becomes its attributes, or else its text."""
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype):
        return value
    if isinstance(value, Tensor):
        local = value.to_local() if hasattr(value, "to_local") else value
        return local.detach().as_subclass(Tensor).cpu()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if hasattr(value, "tolist"):
        is_numbers = getattr(getattr(value, "dtype", None), "kind", "O") in "biuf"
        return torch.as_tensor(value.copy()) if is_numbers else _plain(value.tolist())
    if dataclasses.is_dataclass(value):
        return {each.name: _plain(getattr(value, each.name, None)) for each in dataclasses.fields(value)}
    return _plain(value.to_dict()) if hasattr(value, "to_dict") else repr(value)
