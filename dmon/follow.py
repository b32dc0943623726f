"""Reads the bytes that a file has gained since the last read, on local disks and on NFS."""

import copy
import errno
import gzip
import os
import re
import stat
import time
import zlib
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

from parsers.events import Unreadable

# Large enough to keep NumPy busy, and small enough that a load can be paused between chunks.
CHUNK_BYTES = 512 << 10
# A file of several chunks begins with a small one, which is enough to tell what it is.
FIRST_CHUNK_BYTES = 32 << 10
# The last bytes read are read again, which shows a file that was truncated and has grown back.
OVERLAP_BYTES = 256
# Each hole is looked at in every poll. NFS leaves one or two.
MAX_HOLES = 16
# Logs shrink 10 to 50 times. Repeated lines shrink far more, so this many bytes and lines are always read.
MAX_GZIP_RATIO = 100
MIN_GZIP_BYTES, MIN_GZIP_LINES = 64 << 20, 1_000_000
# What gzip has read ahead counts as unpacked, and hides the ratio. From Python 3.12 it asks for 128 KiB.
GZIP_READ_BYTES = 8 << 10

# A preview reads a file's start, where the job prints its settings, and its last few hundred lines.
FIRST_BYTES, LAST_BYTES = 16 << 10, 64 << 10

_GZIP_MAGIC = b"\x1f\x8b"
_LINE_END = re.compile(rb"[\r\n]")
_NULS = re.compile(rb"\0+")


class Rewritten(Exception):
    """The file was truncated, replaced or changed in place, so it must be read again from its start."""


class PlainFile:
    """A growing file. Each read opens it anew: on NFS only `open` is sure to ask the server."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.size = 0
        self.modified = 0.0
        self.chunk_bytes = CHUNK_BYTES
        # How long the last open took.
        self.open_s = 0.0
        # Why the bytes given may be wrong or incomplete, as the rest of a sentence that names the file.
        self.damage: str | None = None
        self._inode: int | None = None
        self._overlap = b""
        # NFS shows bytes that have not arrived yet as NULs. An event file has NULs of its own.
        self._holes: list[int] = []
        self._watch_holes = "tfevents" not in path.name

    def read(self) -> bytes:
        began = time.monotonic()
        descriptor, status = _open_with_status(self.path)
        self.open_s = time.monotonic() - began
        try:
            self.size, self.modified = status.st_size, status.st_mtime
            kept = len(self._overlap)
            # A byte more than the size, which may lag.
            most = FIRST_CHUNK_BYTES if not self.offset and self.size > CHUNK_BYTES else self.chunk_bytes
            wanted = kept + min(max(self.size - self.offset, 0) + 1, most)
            data = os.pread(descriptor, wanted, self.offset - kept)
            if (
                self._inode not in (None, status.st_ino)
                or not data.startswith(self._overlap)
                or any(os.pread(descriptor, 1, hole) != b"\0" for hole in self._holes)
            ):
                raise Rewritten
        finally:
            os.close(descriptor)
        self._inode = status.st_ino
        if self._watch_holes and len(data) < wanted:
            # NULs at the end are left for the next read, which spares reading the file again once they fill.
            data = data[: max(len(data.rstrip(b"\0")), kept)]
        self._overlap, data = data[-OVERLAP_BYTES:], data[kept:]
        if self._watch_holes and b"\0" in data:
            holes = islice(_NULS.finditer(data), MAX_HOLES - len(self._holes))
            self._holes = [*self._holes, *(self.offset + hole.start() for hole in holes)]
        self.offset += len(data)
        return data

    def peek(self) -> bytes:
        """What `read` would give, which is left for it."""
        return copy.copy(self).read()


class GzipFile(PlainFile):
    """A compressed log, read again from its start if it changes. `offset` counts compressed bytes."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._stream: gzip.GzipFile | None = None
        self._expanded = self._lines = 0

    def read(self) -> bytes:
        status = self.path.stat()
        if self._stream is None:
            self._file = os.fdopen(open_regular(self.path), "rb")
            packed = SimpleNamespace(read=lambda size: self._file.read(min(size, GZIP_READ_BYTES)))
            self._stream = gzip.GzipFile(fileobj=packed, mode="rb")
            self.size, self.modified = status.st_size, status.st_mtime
        elif (status.st_size, status.st_mtime) != (self.size, self.modified):
            self._file.close()
            raise Rewritten
        if self._file.closed:
            return b""
        data = bytearray()
        try:
            while len(data) < self.chunk_bytes and (more := self._stream.read1(CHUNK_BYTES)):
                data += more
        except EOFError:
            # Damage can look the same, where it leads the decoder past the stream's end.
            self.damage = (
                "is a gzip file that is cut short or damaged, so its last readings may be missing or wrong."
            )
        except (gzip.BadGzipFile, zlib.error):
            # Only the checksum at the end shows some damage, after the wrong bytes have been given.
            self.damage = "is a damaged gzip file, so readings may be missing or wrong."
        self.offset = min(self._file.tell(), self.size - 1)
        self._expanded += len(data)
        self._lines += data.count(b"\n") + data.count(b"\r")
        is_large = self._expanded > MIN_GZIP_BYTES or self._lines > MIN_GZIP_LINES
        if not data or self.damage:
            self._close()
        if is_large and self._expanded > MAX_GZIP_RATIO * self.offset:
            self._close()
            raise Unreadable(f"unpacks to over {MAX_GZIP_RATIO} times its size. Unpack it to read it all.")
        return bytes(data)

    def peek(self) -> bytes:
        """A stream cannot be read twice."""
        return b""

    def _close(self) -> None:
        self._file.close()
        self.offset = self.size


class HeadAndTail(PlainFile):
    """Only the first and the last lines of a large file, for a preview while the whole file loads."""

    def read(self) -> bytes:
        if self.offset:
            return b""
        with os.fdopen(open_regular(self.path), "rb") as file:
            status = os.fstat(file.fileno())
            self.offset = self.size = status.st_size
            self.modified = status.st_mtime
            if self.size <= FIRST_BYTES + LAST_BYTES:
                return file.read(self.size)
            head = file.read(FIRST_BYTES)
            # What is not made of lines cannot be entered in the middle.
            if "tfevents" in self.path.name or self.path.suffix == ".json":
                return head
            file.seek(self.size - LAST_BYTES)
            tail = _LINE_END.split(file.read(LAST_BYTES), maxsplit=1)[-1]
            return b"".join(part[: max(part.rfind(b"\n"), part.rfind(b"\r")) + 1] for part in (head, tail))


def open_log(path: Path, ends_only: bool = False) -> PlainFile:
    if is_gzip(path):
        return GzipFile(path)
    return HeadAndTail(path) if ends_only else PlainFile(path)


def is_gzip(path: Path) -> bool:
    """A browser may unpack a download and keep its name. A file that is still empty is taken at its name."""
    if path.suffix != ".gz":
        return False
    try:
        return _GZIP_MAGIC.startswith(read_at(path, 0, len(_GZIP_MAGIC)))
    except OSError:
        # Its reader reports why it cannot be read.
        return True


def read_at(path: Path, offset: int, size: int) -> bytes:
    with os.fdopen(open_regular(path), "rb") as file:
        return os.pread(file.fileno(), size, offset)


def open_regular(path: Path) -> int:
    """A descriptor for reading. Never waits on a FIFO that has taken a log's place."""
    return _open_with_status(path)[0]


def _open_with_status(path: Path) -> tuple[int, os.stat_result]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return descriptor, status
        raise OSError(errno.EINVAL, "Not a regular file")
    except OSError:
        os.close(descriptor)
        raise
