"""`harness.log`: a script's own readings."""

from typing import Any

from harness.errors import notify
from harness.observe import recorder as recorders

_PLAIN = frozenset((float, int))
_warned_of: set[str] = set()


def log(*, step: int | None = None, **metrics: Any) -> None:
    """Add numbers to this rank's log, as in `harness.log(eval_loss=2.31)`. Unobserved, do nothing.

    A value may be a one-element tensor on any device, and is read without waiting for that device.
    `step` is the number of optimizer steps done, for a script that resumes by itself.
    """
    recorder = recorders.current
    if recorder is None:
        return
    recorder.ensure_started()
    if step is not None:
        recorder.set_step(int(step))
    step = recorder.progress.step if step is None else int(step)
    for name, value in metrics.items():
        if type(value) not in _PLAIN:
            metrics[name] = _snapshot(name, value)
    if metrics:
        recorder.log.write("metrics", step=step, metrics=metrics)


def _snapshot(name: str, value: Any) -> Any:
    """The value as it is now, since the script may change a tensor in place before the writer reads it."""
    try:
        if getattr(value, "is_cpu", True):
            return float(value.item() if hasattr(value, "is_cpu") else value)
        from harness.observe import tensors

        return tensors.for_log(tensors.snapshot(value))
    except Exception:
        if value is not None and name not in _warned_of:
            _warned_of.add(name)
            notify(f"harness.log takes single numbers, so {name} ({type(value).__name__}) is left out")
        return None
