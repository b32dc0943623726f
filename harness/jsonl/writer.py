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
_PLAIN = (int, float, str, list, tuple)
_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class LogWriter:
    """A `.jsonl` file. It has two threads: reading a tensor can wait for a GPU, and writing for a disk."""

    every = 1  # It keeps one record in this many.

    def __init__(self) -> None:
        self._waiting: deque[Record] = deque()
        self.start_fields: Record = {}  # What a reader must know of the records that are left out.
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
        self.add({"event": event, "time": time.time(), **fields})

    def add(self, record: Record) -> None:
        if not self.is_paused:
            self._waiting.append(record)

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
        plain: Record = {}
        for name, value in fields.items():
            try:
                if isinstance(value := value() if callable(value) else value, _PLAIN):
                    plain[name] = value
                elif value is not None:
                    plain[name] = self._resolve_all(value) if isinstance(value, dict) else value.item()
            except Exception as error:  # One unreadable value must cost neither its record nor the run.
                if not self._warned:
                    notify(f"cannot read {name} for the log, so it is left out: {error}")
                self._warned = True
        return plain


def _line(record: Record) -> bytes:
    text = _encode(record)
    text = _encode(_strict(record)) if "NaN" in text or "Infinity" in text else text
    # A file name that is not UTF-8 holds lone surrogates, which no strict reader takes.
    return f"{text}\n".encode(errors="replace")


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_strict, value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
