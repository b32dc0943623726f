"""Processes of this host, through psutil."""

try:
    import psutil
except ImportError:  # A training container may hold only torch.
    psutil = None  # type: ignore[assignment]


def ram_bytes() -> int | None:
    """This process's resident memory."""
    return None if psutil is None else psutil.Process().memory_info().rss


def started_at(pid: int) -> float | None:
    """When a process began, in Unix seconds, which tells it from a later one with the same pid."""
    if psutil is None:
        return None
    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return None
