"""Observes a process that is forked from a rank, once it opens a process group of its own."""

import os
import sys
from functools import cache
from importlib import import_module
from typing import Any

from harness.patching import Function, around


@cache
def follow() -> None:
    os.register_at_fork(after_in_child=_in_child)


def _in_child() -> None:
    if c10d := sys.modules.get("torch.distributed.distributed_c10d"):
        around(c10d, "_update_default_pg")(_update_default_pg)


def _update_default_pg(original: Function, group: Any) -> None:
    original(group)
    if group is not None:
        # Only now, since most children are a loader's workers.
        import_module("harness.follow.process").follow_forked()
