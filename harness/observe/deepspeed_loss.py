"""Finds DeepSpeed's loss scale in a loss's graph. Uses torch's private `_saved_other` of a node."""

from typing import Any

from harness import frames
from harness.observe.loss import POWERS, is_constant


def scale_of(node: Any) -> float | None:
    """In fp16, DeepSpeed has a scaler of its own, but not every version and ZeRO stage applies it here."""
    factor: Any = node._saved_other if POWERS.get(type(node).__name__) == 1 else None
    engines = (frame.f_locals.get("self") for frame in frames.callers_in("deepspeed.runtime.engine"))
    scales = (getattr(getattr(engine, "optimizer", None), "loss_scale", None) for engine in engines)
    return float(factor) if is_constant(factor) and float(factor) in scales and factor != 1 else None
