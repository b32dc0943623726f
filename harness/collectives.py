"""Counts the collectives that a rank has entered.

Uses torch's private `distributed_c10d._world.pg_map` and `ProcessGroup._get_sequence_number_for_group`.
"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def process_groups() -> list[Any]:
    """All that torch knows of. Any thread may ask, also while torch is still being imported."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return [] if world is None else list(world.pg_map)


def open_group() -> tuple[int, int] | None:
    """This process's rank in the default group, and that group's size."""
    group = getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)
    return None if group is None else (group.rank(), group.size())


def count(groups: Iterable[Any]) -> int | None:
    """The sum over these groups. None if there is none whose backend keeps a count."""
    total = None
    for group in groups:
        with suppress(RuntimeError):
            total = group._get_sequence_number_for_group() + (total or 0)
    return total
