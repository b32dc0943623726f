"""Turns readings into the lines of the log, away from the training thread."""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import notify
from harness.jsonl.appender import CLOSE_TIMEOUT_S, WRITE_EVERY_S, Appender, OnError

FORMAT_VERSION = 1
Record = dict[str, Any]


class LogWriter:
    """A `.jsonl` file. It has two threads: reading a tensor can wait for a GPU, and writing for a disk."""

    every = 1  # It keeps one record in this many.

    def __init__(self) -> None:
        self._waiting: deque[Record] = deque()
        # While it is paused, another process writes the file.
        self._warned = self.is_paused = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="harness-log", daemon=True)

    def open(self, path: Path, on_error: OnError, event: str, **fields: object) -> None:
        """Begin the file with this record. What `write` has queued so far follows it."""
        self._file = Appender(path, on_error)
        self.write_now(event, **fields)
        self._thread.start()

    def write(self, event: str, **fields: object) -> None:
        """Queue one record. A value may be a callable, which the writer calls, and may wait for a GPU."""
        if not self.is_paused:
            self._waiting.append({"event": event, "time": time.time(), **fields})

    def write_now(self, event: str, **fields: object) -> None:
        """Like `write`, but ahead of the records that wait for a GPU."""
        if not self.is_paused:
            self._write_now({"event": event, "time": time.time(), **fields})

    def discard(self) -> None:
        """Drop all records, since the file will never be opened."""
        self._waiting = deque(maxlen=0)

    def drain(self, timeout_s: float = CLOSE_TIMEOUT_S) -> None:
        """Write all that is queued. Only `write_now` works from here on."""
        if not self._closing.is_set():
            self._closing.set()
            self._thread.join(timeout_s)

    def close(self) -> None:
        self.drain()
        self._file.close()

    def _write_now(self, record: Record) -> None:
        self._file.append(lambda: _line(self._resolve_all(record)))

    def _run(self) -> None:
        for record in self._records():
            self._file.append(_line(record))

    def _records(self) -> Iterator[Record]:
        closing = False
        while not closing:
            closing = self._closing.wait(WRITE_EVERY_S)
            for _ in range(len(self._waiting)):
                yield self._resolve_all(self._waiting.popleft())

    def _resolve_all(self, fields: Record) -> Record:
        plain = {}
        for name, value in fields.items():
            try:
                if (value := value() if callable(value) else value) is not None:
                    plain[name] = self._resolve_all(value) if isinstance(value, dict) else _plain(value)
            except Exception as error:  # One unreadable value must cost neither its record nor the run.
                if not self._warned:
                    notify(f"cannot read {name} for the log, so it is left out: {error}")
                self._warned = True
        return plain


def _plain(value: Any) -> Any:
    return value if isinstance(value, int | float | str | list | tuple) else value.item()


def _line(record: Record) -> bytes:
    # A file name that is not UTF-8 holds lone surrogates, which no strict reader takes.
    text = json.dumps(_strict(record), separators=(",", ":"), ensure_ascii=False)
    return f"{text}\n".encode(errors="replace")


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    return value
