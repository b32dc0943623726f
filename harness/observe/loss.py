"""Recovers the loss that a script means from the tensors that it calls backward() on.

Uses torch's private `grad_fn._saved_other` of a multiplication or division, and `GradScaler._scale`.
"""

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from harness import frames
from harness.observe import tensors
from harness.patching import Function, around, probe

# Multiplications that can lie between a loss and backward(): accumulation, scaling, a framework's own.
MAX_FACTORS = 4
# The power to which each kind of graph node raises its constant.
POWERS = {"MulBackward0": 1, "MulBackward1": 1, "DivBackward0": -1, "DivBackward1": -1, "ToCopyBackward0": 0}


@dataclass(slots=True)
class LossPart:
    """One backward pass's loss, with any loss scale taken out."""

    value: Tensor | float
    # The constant by which the script last multiplied it, as in `loss / 4`.
    factor: float


class LossProbe:
    """Undoes loss scaling and the division for gradient accumulation."""

    def __init__(self) -> None:
        self._scale: Tensor | None = None
        # A factor that has been seen to be one over the number of backward passes in a step.
        self._accumulation = 0.0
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
        value = tensors.snapshot(loss)
        if scale is not None:
            value = value / tensors.snapshot(scale)
        elif "deepspeed" in sys.modules:
            value = value / _deepspeed_scale(loss.grad_fn)
        return LossPart(value, factor)

    @probe("loss")
    def of_step(self, parts: list[LossPart], optimizer: Optimizer | None) -> Any:
        # LBFGS returns the loss at which it started; the later ones belong to its line search.
        parts = parts[:1] if isinstance(optimizer, LBFGS) else parts
        return tensors.for_log(self._combine(parts)) if parts else None

    def _combine(self, parts: list[LossPart]) -> Tensor | float:
        self._steps += 1
        if len(parts) == 1 and not self._accumulation:
            self._accumulates &= self._steps > 1
            return parts[0].value
        total, factors = sum(part.value for part in parts), [part.factor for part in parts]
        if factors[0] == 1:  # Perhaps it was not read.
            factors[0] = factors[-1]
        # Hugging Face's Trainer divides each part by the tokens of the whole step.
        if self._trainer_sums or (len(parts) > 1 and math.isclose(math.fsum(factors), 1, rel_tol=1e-5)):
            self._accumulation = 0.0 if self._trainer_sums else factors[0]
            return total
        # An epoch's last step may have fewer passes than the script divides by.
        if all(factor == self._accumulation for factor in factors):
            return total / math.fsum(factors)
        return total / len(parts)

    def _note_scale(self, original: Function, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        self._scale = getattr(scaler, "_scale", None)  # A disabled scaler has none.
        return scaled


def _factor(node: Any, skip_scale: bool) -> float:
    for _ in range(MAX_FACTORS):
        power = POWERS.get(type(node).__name__)
        if power is None:
            break
        if power:
            other = node._saved_other
            if skip_scale and power > 0 and isinstance(other, Tensor):
                skip_scale = False
            elif not _is_constant(other):
                break
            elif (constant := float(other)) > 0 and constant**power < 1:
                return constant**power
        node = node.next_functions[0][0]
    return 1.0


def _is_constant(other: Any) -> bool:
    if isinstance(other, Tensor):
        return other.is_cpu and other.numel() == 1 and not other.requires_grad
    return other is not None


def _deepspeed_scale(node: Any) -> float:
    """In fp16, DeepSpeed has a scaler of its own, but not every version and ZeRO stage applies it here."""
    factor: Any = node._saved_other if POWERS.get(type(node).__name__) == 1 else None
    engines = (frame.f_locals.get("self") for frame in frames.callers_in("deepspeed.runtime.engine"))
    scales = (getattr(getattr(engine, "optimizer", None), "loss_scale", None) for engine in engines)
    return float(factor) if _is_constant(factor) and float(factor) in scales else 1.0
