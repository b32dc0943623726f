"""Runs an unedited training script on many ranks, and logs it.

A script needs nothing from here. `log` adds metrics of its own, and `resume` lets it survive a restart.
"""

from pkgutil import extend_path

# Keeps a user's own folder of this name importable.
__path__ = extend_path(__path__, __name__)

from harness.metrics import log
from harness.resuming import resume

__all__ = ["log", "resume"]
