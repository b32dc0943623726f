"""Processes of this host, through psutil and /proc."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

try:
    import psutil
except ImportError:  # A training container may hold only torch.
    psutil = None  # type: ignore[assignment]


class ChildProcess(NamedTuple):
    """When a process began, in Unix seconds, and the CPU time of it and of its children that have ended."""

    pid: int
    started: float
    cpu_s: float


def ram_bytes() -> int | None:
    """This process's resident memory."""
    return None if psutil is None else psutil.Process().memory_info().rss


def io_counts(task: str) -> dict[str, int]:
    """Linux's counts of the bytes that a process or thread has read and written, by its path under /proc."""
    try:
        fields = Path("/proc", task, "io").read_text().replace(":", "").split()
    except OSError:
        return {}
    return dict(zip(fields[::2], map(int, fields[1::2]), strict=True))


def main_thread_wrote() -> int:
    """How many bytes this process's main thread has written, to files, pipes and terminals."""
    # Its id is the pid. After a fork, Python's `native_id` is still the parent's.
    return io_counts(f"self/task/{os.getpid()}").get("wchar", 0)


def child_processes() -> Iterator[ChildProcess]:
    """This process's descendants."""
    for child in psutil.Process().children(recursive=True) if psutil else ():
        with contextlib.suppress(psutil.Error):
            yield ChildProcess(child.pid, child.create_time(), sum(child.cpu_times()[:4]))


def started_at(pid: int) -> float | None:
    """When a process began, in Unix seconds, which tells it from a later one with the same pid."""
    if psutil is None:
        return None
    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return None
