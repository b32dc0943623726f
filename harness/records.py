"""Turns readings into the lines of the log, away from the training thread."""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dmon.probes import host
from harness.appender import CLOSE_PATIENCE_S, WRITE_EVERY_S, Appender
from harness.errors import say
from harness.thinning import Record, Thinner

FORMAT_VERSION = 1


class Log:
    """Two threads stand behind it: reading a tensor can wait for a hung GPU, and writing for a hung disk."""

    def __init__(self, path: Path, on_error: Callable[[str], None], every: int = 1) -> None:
        self._file = Appender(path, on_error)
        self._thinner = Thinner(every)
        self._waiting: deque[tuple[str, float, Record]] = deque()
        self._warned = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="harness-log", daemon=True)
        self._thread.start()

    def write(self, event: str, **fields: object) -> None:
        """Queue one record. A value may be a one-element tensor, or a callable that the writer calls."""
        self._waiting.append((event, time.time(), fields))

    def write_ahead(self, event: str, **fields: object) -> None:
        """Like `write`, but pass the records that wait for a device. It takes no tensors."""
        record = {"event": event, "time": time.time(), **fields}
        self._file.append(lambda: _line(self._resolve_all(record)))

    def drain(self) -> None:
        """Hand on all that is queued. Only `write_ahead` works from here on."""
        self._closing.set()
        self._thread.join(CLOSE_PATIENCE_S)

    def close(self) -> None:
        if not self._closing.is_set():
            self.drain()
        self._file.close()

    def _run(self) -> None:
        while not self._closing.wait(WRITE_EVERY_S):
            self._hand_on()
        self._hand_on()
        self._file.append(b"".join(map(_line, self._thinner.finish())))

    def _hand_on(self) -> None:
        ram_bytes = host.ram_bytes() if self._waiting else None
        for _ in range(len(self._waiting)):
            event, at, fields = self._waiting.popleft()
            if event == "step":
                fields.setdefault("ram_bytes", ram_bytes)
            for record in self._thinner.feed({"event": event, "time": at, **self._resolve_all(fields)}):
                self._file.append(_line(record))

    def _resolve_all(self, fields: Record) -> Record:
        plain = {}
        for name, value in fields.items():
            try:
                if (resolved := self._resolve(value)) is not None:
                    plain[name] = resolved
            except Exception as error:  # One unreadable value must cost neither its record nor the run.
                if not self._warned:
                    say(f"cannot read {name} for the log, so it is left out: {error}")
                self._warned = True
        return plain

    def _resolve(self, value: Any) -> Any:
        if callable(value):
            value = value()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, dict):
            return self._resolve_all(value)
        if isinstance(value, list | tuple):
            return [self._resolve(item) for item in value]
        return value.item()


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
