"""Counts the time in `os.fsync` as saving, since that is where a slow disk catches up with a save."""

import os
import threading
from typing import Any

from harness.observe.recorder import Progress
from harness.patching import Function, around


def install(progress: Progress) -> None:
    def sync(original: Function, fd: Any) -> Any:
        if threading.get_ident() != progress.thread:  # The log's writer syncs all the time.
            return original(fd)
        phase = progress.enter("checkpoint")
        try:
            return original(fd)
        finally:
            progress.enter(phase)

    for name in {"fsync", "fdatasync"} & vars(os).keys():
        around(os, name)(sync)
