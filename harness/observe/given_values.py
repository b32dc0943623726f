"""Reads a value given to `harness.log` that is no plain number, such as a tensor."""

from typing import Any

from harness.errors import notify

_warned_of: set[str] = set()


def snapshot(name: str, value: Any) -> Any:
    """The value as it is now, since the script may change a tensor in place before the writer reads it."""
    try:
        if getattr(value, "is_cpu", True):
            return float(value.item() if hasattr(value, "is_cpu") else value)
        from harness import tensors

        return tensors.for_log(tensors.snapshot(value))
    except Exception:
        if value is not None and name not in _warned_of:
            _warned_of.add(name)
            notify(f"harness.log takes single numbers, so {name} ({type(value).__name__}) is left out")
        return None
