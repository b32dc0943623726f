"""Recovers the loss that a script means from the tensors that it calls backward() on.

Uses torch's private `_saved_other` and `_saved_reduction` of a graph's nodes, and `GradScaler._scale`.
"""

import math
import sys
from collections import Counter
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from harness import frames, tensors
from harness.patching import Function, around, probe

# Multiplications that can lie between a loss and backward(): accumulation, scaling, a framework's own.
MAX_FACTORS = 4
SUM = 2  # What a loss function's node holds for `reduction="sum"`.
# The power to which each kind of graph node raises its constant.
POWERS = {"MulBackward0": 1, "MulBackward1": 1, "DivBackward0": -1, "DivBackward1": -1, "ToCopyBackward0": 0}


@dataclass(slots=True)
class LossPart:
    """One backward pass's loss, with any loss scale taken out."""

    value: Tensor | float
    # The constant by which the script last multiplied it, as in `loss / 4`. 0 for a part of unknown size.
    factor: float
    call_site: int | None
    scale: Tensor | float | None = None
    # Looked at only for a loss that is not finite.
    has_finite_weights: bool | None = None


class LossProbe:
    """Undoes loss scaling and the division for gradient accumulation."""

    def __init__(self) -> None:
        self._scale: Tensor | None = None
        # A factor that has been seen to be one over the number of backward passes in a step.
        self._accumulation: float | None = None
        # Reading the graph takes time, which a script that never accumulates is spared after its first step.
        self._accumulates, self._steps = True, 0
        self._trainer_sums: bool | None = None

    @probe("loss")
    def install(self) -> None:
        around(torch.amp.GradScaler, "scale")(self._note_scale)

    @probe("loss")
    def capture(self, loss: Tensor, earlier: int) -> LossPart:
        """Reads nothing from a GPU. `earlier` counts the backward passes of this step so far."""
        scale, self._scale = self._scale, None
        if self._trainer_sums is None:
            self._trainer_sums = any(frames.callers_in("transformers.trainer"))
        self._accumulates |= earlier > 0
        factor = _factor(loss.grad_fn, skip_scale=scale is not None) if self._accumulates else 1.0
        value, by = tensors.snapshot(loss), None if scale is None else tensors.snapshot(scale)
        if by is None and "deepspeed" in sys.modules:
            by = import_module("harness.observe.deepspeed_loss").scale_of(loss.grad_fn)
        site = frames.call_site() if self._accumulates else None
        return LossPart(value if by is None else value / by, factor, site, by)

    @probe("loss")
    def of_step(self, parts: list[LossPart], batches: int) -> Tensor | float:
        """The parts add up. Only micro-batches that the script has not divided are averaged."""
        self._steps += 1
        if len(parts) == 1 and not self._accumulation:
            self._accumulates &= self._steps > 1
            return parts[0].value
        total, factors = sum(part.value for part in parts), [part.factor for part in parts]
        # Hugging Face's Trainer divides each part by the tokens of the whole step.
        if self._trainer_sums or (len(parts) > 1 and math.isclose(math.fsum(factors), 1, rel_tol=1e-5)):
            self._accumulation = None if self._trainer_sums or batches < 2 else factors[0] or None
            return total
        # An epoch's last step may have fewer passes than the script divides by.
        if all(factor == self._accumulation for factor in factors):
            return total / min(1, math.fsum(factors))
        # Each micro-batch goes through all the lines, unless the last has one of its own, as under `no_sync`.
        rounds, *others = set(Counter(part.call_site for part in parts).values())
        is_divided = all(part.factor < 1 for part in parts if part.call_site is not None)
        return total if is_divided else total / min(batches, len(parts) if others else rounds)

    def _note_scale(self, original: Function, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        self._scale = getattr(scaler, "_scale", None)  # A disabled scaler has none.
        return scaled


def _factor(node: Any, skip_scale: bool) -> float:
    for _ in range(MAX_FACTORS):
        power = POWERS.get(type(node).__name__)
        if power is None:
            return float(getattr(node, "_saved_reduction", None) != SUM and "Sum" not in type(node).__name__)
        if power:
            other = node._saved_other
            if skip_scale and power > 0 and isinstance(other, Tensor):
                skip_scale = False
            elif not is_constant(other):
                return float(power > 0)
            elif (constant := float(other)) > 0 and constant**power < 1:
                return constant**power
        node = node.next_functions[0][0]
    return 1.0


def is_constant(other: Any) -> bool:
    if isinstance(other, Tensor):
        return other.is_cpu and other.numel() == 1 and not other.requires_grad
    return other is not None
