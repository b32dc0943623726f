"""Runs dmon with its calls to the file system counted, and with a delay in each open, as on a file server.

python file_calls.py COUNTS_FILE OPEN_SECONDS [dmon's arguments]
"""

import mmap
import os
import struct
import sys
import time
from pathlib import Path
from typing import Any

CALLS = ("opens", "reads", "folder entries listed")


def counting_calls(counts: Path, open_s: float = 0.0) -> tuple[object, ...]:
    """The command that stands for `dmon`."""
    counts.write_bytes(bytes(8 * len(CALLS)))
    return sys.executable, __file__, counts, open_s


def calls_so_far(counts: Path) -> dict[str, int]:
    return dict(zip(CALLS, struct.unpack(f"{len(CALLS)}q", counts.read_bytes()), strict=True))


def main() -> int:
    with Path(sys.argv.pop(1)).open("r+b") as file:
        counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    open_s, pread = float(sys.argv.pop(1)), os.pread
    job = sys.argv[-1]
    entries = len(list(Path(job).iterdir()))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).startswith(job):
            counts[0] += 1
            if open_s:
                time.sleep(open_s)
        elif event in ("os.scandir", "os.listdir") and str(arguments[0]) == job:
            counts[2] += entries

    def counted_pread(descriptor: int, size: int, offset: int) -> bytes:
        counts[1] += 1
        return pread(descriptor, size, offset)

    sys.addaudithook(audit)
    os.pread = counted_pread
    from tui.cli import main as dmon

    return dmon()


if __name__ == "__main__":
    sys.exit(main())
