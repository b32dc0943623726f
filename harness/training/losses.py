"""Recovers the loss that a script means from the tensors that it calls backward() on.

Leans on `grad_fn._saved_other` of a multiplication or division, and on `GradScaler._scale`.
"""

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.training import callers
from harness.training.patching import Function, around

# Multiplications that can lie between a loss and backward(): accumulation, scaling, a framework's own.
MOST_FACTORS = 4


@dataclass(frozen=True, slots=True)
class Part:
    """One backward pass's loss, with any loss scale taken out."""

    value: Tensor
    # The constant by which the script last multiplied it, as in `loss / 4`.
    factor: float


class Losses:
    def __init__(self) -> None:
        self._scale: Tensor | None = None
        # A factor that has been seen to be one over the number of backward passes in a step.
        self._accumulation = 0.0
        self._trainer_sums: bool | None = None

    def install(self) -> None:
        around(torch.amp.GradScaler, "scale")(self._note_scale)

    def capture(self, loss: Tensor) -> Part:
        """Reads nothing from a GPU."""
        scale, self._scale = self._scale, None
        if self._trainer_sums is None:
            self._trainer_sums = any(
                f.f_globals.get("__name__") == "transformers.trainer" for f in callers.frames()
            )
        factor = _factor(loss.grad_fn, skip_scale=scale is not None)
        value = local(loss.detach())
        divisor: Any = _deepspeed_scale() if scale is None else scale
        return Part(value.clone() if divisor is None else value / divisor, factor)

    def combine(self, parts: list[Part]) -> tuple[list[Tensor], float]:
        """The step's loss is the sum of these tensors times this number."""
        values, factors = [part.value for part in parts], [part.factor for part in parts]
        # Hugging Face's Trainer divides each part by the tokens of the whole step.
        if self._trainer_sums or (len(parts) > 1 and math.isclose(math.fsum(factors), 1, rel_tol=1e-5)):
            self._accumulation = factors[0]
            return values, 1.0
        # An epoch's last step may have fewer passes than the script divides by.
        if all(factor == self._accumulation for factor in factors):
            return values, 1 / math.fsum(factors)
        return values, 1 / len(parts)

    def _note_scale(self, original: Function, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            self._scale = scaler._scale
        return scaled


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _factor(node: Any, skip_scale: bool) -> float:
    for _ in range(MOST_FACTORS):
        name = type(node).__name__
        if name in ("MulBackward0", "DivBackward0", "MulBackward1", "DivBackward1"):
            other = node._saved_other
            if skip_scale and name == "MulBackward0" and isinstance(other, Tensor):
                skip_scale = False
            elif (
                isinstance(other, Tensor) and (other.requires_grad or other.numel() != 1 or not other.is_cpu)
            ) or other is None:
                break
            elif 0 < (factor := float(other) ** (1 if name[0] == "M" else -1) if float(other) else 0) < 1:
                return float(factor)
        elif name not in ("ToCopyBackward0", "CloneBackward0"):
            break
        node = node.next_functions[0][0]
    return 1.0


def _deepspeed_scale() -> float | None:
    """In fp16, DeepSpeed scales the loss with a scaler of its own."""
    if "deepspeed" not in sys.modules:
        return None
    for frame in callers.frames():
        if (
            frame.f_globals.get("__name__") == "deepspeed.runtime.engine"
            and frame.f_code.co_name == "backward"
        ):
            engine = frame.f_locals["self"]
            return float(engine.optimizer.cur_scale) if engine.fp16_enabled() else None
    return None
