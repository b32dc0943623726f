"""Reads the two ends of a file, to tell what it holds without reading all of it."""

import os
import re
import zlib
from contextlib import suppress
from functools import lru_cache

from dmon.discovery.documents import is_document_or_data
from dmon.discovery.walk import FileEntry
from dmon.follow import is_gzip, open_regular
from parsers.detect import HEAD_BYTES, ReadOptions, choose_parser, is_binary
from parsers.events import RankSeen, Readings, Reparse, Unreadable
from parsers.skim import FileSummary, skim

# Past the start-up lines of most jobs, and enough of the end to hold a launcher's summary.
END_BYTES = 48 * 1024
# With lines this long, an end holds too few whole ones to show what the file is.
LONG_LINE_BYTES = END_BYTES // 2
_GZIP_PIECE_BYTES = 128

_EVIDENCE_NAME = re.compile(
    r"(?:^|[._-])(?:dmesg|kern|syslog|journal(?:ctl)?|pods|describe|nvidia-smi|nvidia-bug-report|sacct"
    r"|scontrol|squeue|sinfo|seff)(?:$|[._-])|^error\.json$|^messages$",
    re.IGNORECASE,
)


def is_evidence_name(name: str) -> bool:
    return bool(_EVIDENCE_NAME.search(name))


def peek(entry: FileEntry) -> FileSummary:
    """Cached while the file's size and time stay the same. A failure to read it is not cached."""
    try:
        return _peek(entry)
    except OSError:
        return FileSummary(unreadable=True)


@lru_cache(maxsize=1 << 14)
def _peek(entry: FileEntry) -> FileSummary:
    return skim(entry.name.removesuffix(".gz"), *_ends(entry))


@lru_cache(maxsize=1 << 12)
def reads_as_training(entry: FileEntry) -> bool:
    """Whether either end of a large file gives readings. A corpus may well hold the word "loss"."""
    for data in read_ends(entry):
        parser = choose_parser(entry.name.removesuffix(".gz"), data[:HEAD_BYTES], ReadOptions())
        try:
            events = parser.feed(data) if parser else []
        except Unreadable:
            continue
        rows = sum(len(each.rows) for each in events if isinstance(each, Readings))
        if rows + sum(isinstance(each, RankSeen | Reparse) for each in events) > 1:
            return True
    return False


@lru_cache(maxsize=1 << 12)
def is_other_text(entry: FileEntry) -> bool:
    """Whether it is a document, a script or a data set."""
    return is_document_or_data(entry.path, read_ends(entry)[0])


@lru_cache(maxsize=1 << 12)
def has_long_lines(entry: FileEntry) -> bool:
    head = read_ends(entry)[0]
    longest = max(map(len, head.replace(b"\0", b"").splitlines()), default=0)
    return longest > LONG_LINE_BYTES and not is_binary(entry.name, head[:HEAD_BYTES])


def read_ends(entry: FileEntry) -> tuple[bytes, bytes]:
    """The first bytes, and the whole lines among the last ones that those do not include."""
    try:
        return _ends(entry)
    except OSError:
        # The model's reader reports why it cannot be read.
        return b"", b""


def _ends(entry: FileEntry) -> tuple[bytes, bytes]:
    descriptor = open_regular(entry.path)
    try:
        head = os.pread(descriptor, END_BYTES, 0)
        if is_gzip(entry.path):
            return _unpacked(head), b""
        if entry.size <= 2 * END_BYTES:
            return head + os.pread(descriptor, END_BYTES, len(head)), b""
        tail = os.pread(descriptor, END_BYTES, entry.size - END_BYTES)
        return head, re.split(rb"[\r\n]", tail, maxsplit=1)[-1]
    finally:
        os.close(descriptor)


def _unpacked(packed: bytes) -> bytes:
    """In pieces, so that what precedes any damage still shows what the file is."""
    stream, data = zlib.decompressobj(wbits=31), b""
    with suppress(zlib.error):
        for start in range(0, len(packed), _GZIP_PIECE_BYTES):
            if room := 2 * END_BYTES - len(data):
                data += stream.decompress(packed[start : start + _GZIP_PIECE_BYTES], room)
    return data
