"""Reads where the earlier attempts of a run left off, from the ends of its logs."""

import json
import mmap
from contextlib import suppress
from pathlib import Path


def last_step(folder: Path, pattern: str = "rank*.jsonl") -> int:
    try:
        return max((last_field(path, "step", "step", 0) for path in folder.glob(pattern)), default=0)
    except OSError:
        return 0


def last_field(path: Path, event: str, field: str, default: int) -> int:
    """A field of the last whole record of a kind, found from the end of what may be gigabytes."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        end = len(data)
        while (found := data.rfind(f'"{event}"'.encode(), 0, end)) >= 0:
            end = data.rfind(b"\n", 0, found) + 1
            data.seek(end)
            with suppress(ValueError, KeyError, TypeError):
                if (record := json.loads(data.readline()))["event"] == event:
                    return int(record[field])
    return default
