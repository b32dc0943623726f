"""Scrolls and searches one file by byte offset, so that its size costs nothing."""

import atexit
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from dmon.follow import GzipFile, is_gzip, open_regular, read_at
from dmon.output.files import OutputFile
from dmon.output.lines import OutputLine, as_shown, split_rank
from parsers.events import Unreadable

# A longer line is shown as several.
BLOCK_BYTES = 64 << 10
SEARCH_BYTES = 4 << 20
# One rank's lines are looked for this far at a time, since a rank that prints nothing would cost the whole
# file.
MAX_FILTERED_BYTES = 16 << 20


class FilePane:
    """A pager's source for one file, or for one rank's lines in it. Its positions are byte offsets."""

    def __init__(self, file: OutputFile, only_rank: int | None = None, whole_lines: bool = False) -> None:
        path = file.path
        self._path = _unpacked(path, path.stat().st_mtime) if is_gzip(path) else path
        self._only_rank = only_rank
        with self._open() as opened:
            self.end = os.fstat(opened.fileno()).st_size
            if whole_lines:
                last = os.pread(opened.fileno(), min(self.end, BLOCK_BYTES), max(self.end - BLOCK_BYTES, 0))
                self.end -= len(last.rpartition(b"\n")[2])
        if file.until_byte is not None:
            self.end = min(self.end, file.until_byte)
        elif file.until_line is not None:
            self.end = self.start_of_line(file.until_line + 1)

    def after(self, position: int, count: int) -> list[OutputLine]:
        return list(islice(self._forwards(position), count))

    def before(self, position: int, count: int) -> list[OutputLine]:
        return list(islice(self._backwards(position), count))[::-1]

    def find(self, pattern: re.Pattern[bytes], position: int, backwards: bool = False) -> int | None:
        """The start of the nearest line with a match. The pattern sees the text in lower case."""
        for start, data in self._blocks(position, SEARCH_BYTES, backwards):
            hits = [start + data.rfind(b"\n", 0, hit.start()) + 1 for hit in pattern.finditer(data.lower())]
            for hit in reversed(hits) if backwards else hits:
                if self._only_rank is None or any(line.start == hit for line in self.after(hit, 1)):
                    return hit
        return None

    def start_of_line(self, number: int) -> int:
        """Lines count from 1. Past the last one, this is the end."""
        counts = _line_counts(self._path, self._path.stat().st_ino)
        if counts[-1][0] > self.end:
            del counts[1:]
        offset, lines = next(entry for entry in reversed(counts) if entry[1] < max(number, 1))
        with self._open() as file:
            while lines + 1 < number and (
                data := os.pread(file.fileno(), min(SEARCH_BYTES, self.end - offset), offset)
            ):
                if lines + (more := data.count(b"\n")) + 1 >= number:
                    return offset + len(data) - len(data.split(b"\n", number - lines - 1)[-1])
                offset, lines = offset + len(data), lines + more
                if offset > counts[-1][0]:
                    counts.append((offset, lines))
        return offset if lines + 1 >= number else self.end

    def bytes_between(self, start: int, end: int) -> bytes:
        return read_at(self._path, start, end - start)

    def _open(self) -> BinaryIO:
        return os.fdopen(open_regular(self._path), "rb")

    def _forwards(self, position: int) -> Iterator[OutputLine]:
        limit = self.end if self._only_rank is None else min(self.end, position + MAX_FILTERED_BYTES)
        with self._open() as file:
            file.seek(position)
            while position < limit and (raw := file.readline(min(BLOCK_BYTES, self.end - position))):
                yield from self._line(position, raw)
                position += len(raw)

    def _backwards(self, position: int) -> Iterator[OutputLine]:
        limit = 0 if self._only_rank is None else max(position - MAX_FILTERED_BYTES, 0)
        for start, data in self._blocks(position, BLOCK_BYTES, backwards=True):
            for line in reversed(list(re.finditer(rb"[^\n]*\n|[^\n]+", data))):
                yield from self._line(start + line.start(), line[0])
            if start <= limit:
                return

    def _blocks(self, position: int, size: int, backwards: bool) -> Iterator[tuple[int, bytes]]:
        """Blocks of whole lines from a position on or back, with their offsets. A longer line is split."""
        with self._open() as file:
            while True:
                start = max(position - size, 0) if backwards else position
                end = position if backwards else min(start + size, self.end)
                if not (data := os.pread(file.fileno(), max(end - start, 0), start)):
                    return
                if backwards and start:
                    cut = data.find(b"\n", 0, -1) + 1
                    start, data = start + cut, data[cut:]
                elif not backwards and end < self.end:
                    data = data[: data.rfind(b"\n") + 1 or len(data)]
                yield start, data
                position = start if backwards else start + len(data)

    def _line(self, start: int, raw: bytes) -> Iterator[OutputLine]:
        # A job that writes on at its old offset after a truncation leaves NULs before that.
        if not raw.strip(b"\0"):
            return
        text = as_shown(raw)
        if self._only_rank is None or (split_rank(text)[0] or 0) == self._only_rank:
            yield OutputLine(start, start + len(raw), text)


@lru_cache(maxsize=64)
def _line_counts(path: Path, inode: int) -> list[tuple[int, int]]:
    """Offsets in a file and the lines before each, as far as they were counted. A replay asks often."""
    return [(0, 0)]


@lru_cache(maxsize=64)
def _unpacked(path: Path, modified: float) -> Path:
    """A gzip stream cannot be read backwards, so it is unpacked once into a temporary file."""
    descriptor, name = tempfile.mkstemp(prefix="dmon-")
    atexit.register(Path(name).unlink, missing_ok=True)
    packed = GzipFile(path)
    # The run's notices already say why a damaged or oversized file ends early.
    with os.fdopen(descriptor, "wb") as copy, contextlib.suppress(Unreadable):
        copy.writelines(iter(packed.read, b""))
    return Path(name)
