"""Tells whether a process on this host still has a run's files open for writing."""

import contextlib
from pathlib import Path

import psutil


def writes(process: psutil.Process, paths: set[Path]) -> bool:
    # Only Linux reports the mode of an open file.
    return any(Path(f.path) in paths and getattr(f, "mode", "w") != "r" for f in process.open_files())


class LogWriters:
    """Searches this user's processes once, and after that watches only those that it found."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = {path.resolve() for path in paths}
        this = psutil.Process()
        # In a batch script, dmon and the shell above it write to the job's output too.
        own = {this.pid, *(parent.pid for parent in this.parents())}
        processes = (each for each in psutil.process_iter(["uids"]) if each.info["uids"] == this.uids())
        self._writers = [each for each in processes if each.pid not in own and self._writes(each)]

    def any_left(self) -> bool:
        self._writers = list(filter(self._writes, self._writers))
        return bool(self._writers)

    def _writes(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            return writes(process, self._paths)
        return False
