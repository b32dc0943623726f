"""Divides what a GPU holds outside torch's allocator between this process and others."""

from typing import NamedTuple

# More than a CUDA context, the libraries' kernels and NCCL's buffers take together.
MAX_CONTEXT_BYTES = 6 << 30
# The driver keeps up to this much that it lists under no process.
UNLISTED_BYTES = 1 << 30


class Sharing(NamedTuple):
    """`others_bytes` includes the processes that the driver does not list, such as another container's."""

    context_bytes: int
    others_bytes: int
    others: dict[int, int]


def divide(used: int, reserved: int, processes: dict[int, int], own_pid: int) -> Sharing | None:
    """`processes` has each pid's bytes. None where this process cannot be told among them.

    In a container the pids are the host's, and this process is the one that holds a little more than torch
    has reserved. Where two do, they hold nearly the same, so the choice hardly matters.
    """
    if processes.get(own_pid, -1) < reserved:
        most = reserved + MAX_CONTEXT_BYTES
        fitting = [pid for pid, held in processes.items() if reserved <= held <= most]
        if not fitting:
            return None
        own_pid = min(fitting, key=processes.__getitem__)
    others = {pid: held for pid, held in processes.items() if pid != own_pid}
    unlisted, outside = used - sum(processes.values()), max(used - reserved, 0)
    others_bytes = min(sum(others.values()) + (unlisted if unlisted > UNLISTED_BYTES else 0), outside)
    return Sharing(outside - others_bytes, others_bytes, others)
