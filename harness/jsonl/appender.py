"""A file that a thread of its own appends to, so that nothing else ever waits for the log disk."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# What a killed process can lose.
WRITE_EVERY_S = 0.2
# On NFS and Lustre, another host is sure to see only what has been synced.
SYNC_EVERY_S = 1.0
# What may wait in memory for a disk that has stopped answering.
MAX_WAITING_BYTES = 64 << 20
# How long the end of a process waits for such a disk.
CLOSE_TIMEOUT_S = 10.0

Piece = bytes | Callable[[], bytes]
# Is told why a file cannot be written.
OnError = Callable[[str], None]


class Appender:
    """An append-only file. A write that fails is dropped and reported, and later ones are tried again."""

    def __init__(self, path: Path, on_error: OnError) -> None:
        self._path, self._on_error = path, on_error
        self._waiting: deque[Piece] = deque()
        self._bytes_given = self._bytes_taken = 0
        self._fd: int | None = None
        self._unsynced = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="harness-disk", daemon=True)
        self._thread.start()

    def append(self, piece: Piece) -> None:
        """A callable is called on the disk's thread, so it may look at the disk itself."""
        if self._bytes_given - self._bytes_taken > MAX_WAITING_BYTES:
            self._on_error(f"{self._path}: the disk does not keep up")
            return
        if isinstance(piece, bytes):
            self._bytes_given += len(piece)
        self._waiting.append(piece)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        synced_at, closing = 0.0, False
        while not closing:
            closing = self._closing.wait(WRITE_EVERY_S)
            try:
                fd = self._write(self._take())
                if self._unsynced and (closing or time.monotonic() - synced_at >= SYNC_EVERY_S):
                    synced_at, self._unsynced = time.monotonic(), False
                    os.fsync(fd)
            except OSError as error:
                self._on_error(f"{self._path}: {error.strerror}")
                self._close_file()
        self._close_file()

    def _take(self) -> bytes:
        pieces = [self._waiting.popleft() for _ in range(len(self._waiting))]
        self._bytes_taken += sum(len(piece) for piece in pieces if isinstance(piece, bytes))
        return b"".join(piece if isinstance(piece, bytes) else piece() for piece in pieces)

    def _write(self, data: bytes) -> int:
        if self._fd is None:
            self._fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            size = os.fstat(self._fd).st_size
            if size and os.pread(self._fd, 1, size - 1) != b"\n":
                data = b"\n" + data  # Ends the line that a kill or a full disk tore.
        while data:
            self._unsynced = True
            data = data[os.write(self._fd, data) :]
        return self._fd

    def _close_file(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):
                os.close(fd)
