"""Processes of this host, through /proc, since a training environment may lack psutil."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")


class ChildProcess(NamedTuple):
    """When a process began, in Unix seconds, and the CPU time of it and of its children that have ended."""

    pid: int
    started: float
    cpu_s: float


def ram_bytes() -> int | None:
    """This process's resident memory."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return None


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
    children: defaultdict[int, list[ChildProcess]] = defaultdict(list)
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            pid, fields = int(path.name), _stat(path.name)
            children[int(fields[1])].append(
                ChildProcess(pid, _started(fields), sum(map(int, fields[11:15])) / _TICKS)
            )
    found = children.pop(os.getpid(), [])
    for child in found:
        found += children.pop(child.pid, [])
        yield child


def started_at(pid: int) -> float | None:
    """When a process began, in Unix seconds, which tells it from a later one with the same pid."""
    with contextlib.suppress(OSError):
        return _started(_stat(str(pid)))
    return None


def _stat(pid: str) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on, since the second may hold anything."""
    return Path("/proc", pid, "stat").read_bytes().rpartition(b") ")[2].split()


def _started(fields: list[bytes]) -> float:
    # The kernel gives its boot time in whole seconds, and psutil, which `dmon stop` asks, counts from that.
    return int(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)) + int(fields[19]) / _TICKS
