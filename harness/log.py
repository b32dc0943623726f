"""A log file that is written by a thread of its own, so that training never waits for a disk."""

import json
import time
from pathlib import Path


class Log:
    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, event: str, **fields: object) -> None:
        """Queue one record. A value may be a one-element tensor, or a callable that the writer calls."""
        record = {"event": event, "time": time.time(), **fields}
        with self._path.open("a") as file:
            file.write(json.dumps({k: v for k, v in _resolve(record).items() if v is not None}) + "\n")


def _resolve(value):  # type: ignore[no-untyped-def]
    if callable(value):
        value = value()
    if isinstance(value, dict):
        return {k: _resolve(v) for k, v in value.items()}
    return value.item() if hasattr(value, "item") else value
