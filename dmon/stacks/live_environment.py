"""Reads the variables that a process has now. /proc/PID/environ has only those that it started with.

Lightning's first rank, Ray's workers and many children of `mp.spawn` set their rank later. C's `environ`
is read from the process's memory, which needs the same permission as py-spy and does not stop the process.
"""

import os
import re
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO

# The start of each file's mapping. The program comes first: if it uses `environ`, its copy is the real one.
_FIRST_PAGES = re.compile(r"^([0-9a-f]+)-\S+ \S+ 0+ \S+ \S+ +(/.*)$", re.MULTILINE)
_LIBC = re.compile(r"/(?:libc\.so|libc-[\d.]+so|ld-musl)[^/]*$")
# ELF's layouts for 64 bits, little-endian, with only the fields that are needed here.
_MAGIC, _SHARED_OBJECT, _DYNAMIC_SYMBOLS = b"\x7fELF\x02\x01", 3, 11
_HEADER, _SECTION, _SYMBOL = map(struct.Struct, ("<6s10xH22xQ12xH", "<4xI16xQQI20x", "<I2xHQ8x"))
MOST_VARIABLES, LONGEST_VARIABLE = 10_000, 256


def read_variables(pid: int, maps: str) -> dict[str, str] | None:
    """None where that is not allowed or not possible. Long values are cut off."""
    try:
        program = str(Path(f"/proc/{pid}/exe").readlink())
        for start, path in _FIRST_PAGES.findall(maps):
            is_wanted = path == program or _LIBC.search(path)
            if is_wanted and (symbol := _environ_symbol(f"/proc/{pid}/root{path}")):
                value, is_relative = symbol
                with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
                    entries = _strings(memory, value + int(start, 16) * is_relative)
                    return dict(entry.partition("=")[::2] for entry in entries)
    except (OSError, struct.error, IndexError, OverflowError):
        pass
    return None


def _strings(memory: BinaryIO, address: int) -> Iterator[str]:
    def pointer_at(place: int) -> int:
        return int.from_bytes(os.pread(memory.fileno(), 8, place), "little")

    array = pointer_at(address)
    for index in range(MOST_VARIABLES):
        if not (entry := pointer_at(array + 8 * index)):
            return
        yield os.pread(memory.fileno(), LONGEST_VARIABLE, entry).partition(b"\0")[0].decode(errors="replace")


def _environ_symbol(path: str) -> tuple[int, bool] | None:
    """Where the file defines `environ`, and whether that counts from the file's start in memory."""
    with Path(path).open("rb") as file:

        def read(offset: int, size: int) -> bytes:
            return os.pread(file.fileno(), size, offset)

        magic, kind, table, count = _HEADER.unpack(read(0, _HEADER.size))
        sections = list(_SECTION.iter_unpack(read(table, count * _SECTION.size))) if magic == _MAGIC else []
        for section, offset, size, link in sections:
            if section == _DYNAMIC_SYMBOLS:
                value = _defined_environ(read(offset, size), read(*sections[link][1:3]))
                return None if value is None else (value, kind == _SHARED_OBJECT)
    return None


@cache
def _defined_environ(symbols: bytes, names: bytes) -> int | None:
    entries = _SYMBOL.iter_unpack(symbols)
    wanted = (b"environ\0", b"__environ\0")
    return next(
        (value for name, section, value in entries if section and names.startswith(wanted, name)), None
    )
