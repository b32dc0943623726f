"""Processes of this host, through psutil and /proc."""

import threading
from pathlib import Path

try:
    import psutil
except ImportError:  # A training container may hold only torch.
    psutil = None  # type: ignore[assignment]


def ram_bytes() -> int | None:
    """This process's resident memory."""
    return None if psutil is None else psutil.Process().memory_info().rss


def bytes_written() -> tuple[int, int]:
    """By this process's main thread to anything, and by all its threads to files, as Linux counts them."""
    try:
        main = Path(f"/proc/self/task/{threading.main_thread().native_id}/io").read_text().split()
        whole = Path("/proc/self/io").read_text().split()
        return int(main[main.index("wchar:") + 1]), int(whole[whole.index("write_bytes:") + 1])
    except (OSError, ValueError):
        return 0, 0


def started_at(pid: int) -> float | None:
    """When a process began, in Unix seconds, which tells it from a later one with the same pid."""
    if psutil is None:
        return None
    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return None
