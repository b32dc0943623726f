"""Runs an unedited training script on many ranks, and logs it.

A script needs nothing from here. `log` adds metrics of its own, `resume` lets it survive a restart, and
`attach` logs a process that `python -m harness` did not start.
"""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# Keeps a user's own folder of this name importable.
__path__ = extend_path(__path__, __name__)

if TYPE_CHECKING:
    from harness.observe.attach import attach
    from harness.observe.metrics import log
    from harness.rank.resume import resume

__all__ = ["attach", "log", "resume"]
_MODULES = {"attach": "observe.attach", "log": "observe.metrics", "resume": "rank.resume"}


def __getattr__(name: str) -> Any:
    """Imports each function at its first use, so that observing loads nothing of the other parts."""
    if name not in _MODULES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"harness.{_MODULES[name]}"), name))
