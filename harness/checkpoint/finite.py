"""Finds the tensor that makes a state unfit to resume from.

A weight must be finite. Any other tensor may hold infinities, as a mask does or a second moment that has
overflowed, but no NaN. What a tensor held before training is its right value, except NaN in a weight.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.checkpoint.state_dicts import Parts, dotted, named_parameters, tensors_in
from harness.sharded import local_tensors


class FiniteCheck:
    """Judges this rank's shards. Made before training, to see what the script has put there itself."""

    def __init__(self, parts: Parts) -> None:
        self._parts, states = parts, {}
        for name, part in parts.objects.items():
            with suppress(Exception):  # It may have no state to give before the first step.
                states[name] = {} if isinstance(part, Optimizer) else parts.state(name)
        weights = dict(self._weights())
        self._may_hold_inf = {name for name, weight in weights.items() if _holds(weight, torch.isinf)}
        self._may_hold_nan = {name for name, other in _others(states) if _holds(other, torch.isnan)}

    def flaw(self, states: dict[str, Any]) -> str | None:
        """What is wrong with the parts' weights or with these states, as a phrase."""
        for name, weight in self._weights():
            if _holds(weight, torch.isnan if name in self._may_hold_inf else lambda t: ~t.isfinite()):
                return f"{name} is not finite"
        for name, other in _others(states):
            if name not in self._may_hold_nan and _holds(other, torch.isnan):
                return f"{name} holds NaN"
        return None

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        # Modules come first, since they have the better names.
        for name, part in sorted(
            self._parts.objects.items(), key=lambda item: isinstance(item[1], Optimizer)
        ):
            for key, weight in named_parameters(part).items():
                if weight.requires_grad and id(weight) not in seen:
                    seen.add(id(weight))
                    yield f"{name}.{key}", weight


def _others(states: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """A single number is a score or a count, for which NaN may mean "none yet"."""
    for path, tensor in tensors_in(states).items():
        if not torch.nn.parameter.is_lazy(tensor) and tensor.size().numel() > 1:
            yield dotted(path), tensor


def _holds(tensor: Tensor, test: Callable[[Tensor], Tensor]) -> bool:
    # Not every kind of tensor can be asked: a lazy, a meta or a quantized one cannot.
    with suppress(RuntimeError, ValueError), torch.no_grad():
        for local in local_tensors(tensor):
            values = local.coalesce().values() if local.is_sparse else local
            is_inexact = values.is_floating_point() or values.is_complex()
            # The sum needs no memory, and is finite for nearly every sound tensor.
            if is_inexact and not values.sum().isfinite() and test(values).any():
                return True
    return False
