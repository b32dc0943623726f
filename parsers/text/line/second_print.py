"""Finds a line that holds two prints, as when a process wrote before another's newline."""

import re

from parsers.lines.prefixes import launcher_prefix

_MPI_TAG = re.compile(rb"\[0+,0+\](?:\[[\w.-]+:0+\])?<std(?:out|err)>:")
_OPENING_TAG = re.compile(rb"\[[A-Za-z]")
_AFTER_BAR = re.compile(rb"(?:it/s|s/it)(?:,[^\[\]]{0,400})?\] *(?=[^\s\],])")


def find_second_print(shape: bytes) -> tuple[int, int] | None:
    """Where the prefix that both prints share ends, and where the second begins. All digits are 0."""
    if tag := _MPI_TAG.search(shape, 1):
        if tag.start() < launcher_prefix(shape[:200].decode("latin-1")).end:
            tag = _MPI_TAG.search(shape, tag.end())
        if tag:
            return 0, tag.start()
    if (notice := shape.find(b"slurmstepd: ")) > 0 and b"loss" in shape[:notice].lower():
        return 0, notice
    if b"/" not in shape and shape.lower().count(b"loss") < 2:
        return None
    start = launcher_prefix(shape[:200].decode("latin-1")).end
    if bar := _AFTER_BAR.search(shape, start):
        return start, bar.end()
    tagged = _OPENING_TAG.search(shape, start, 100)
    for begin in (start, 0, tagged.start() if tagged else 0):
        opening = shape[begin : shape.find(b"0", begin) + 1]
        again = shape.find(opening, begin + len(opening)) if 3 <= len(opening) <= 40 else -1
        unseparated = again > 0 and shape[again - 1 : again] not in b" \t,|_/'\"("
        if unseparated and b"loss" in shape[:again].lower() and b"loss" in shape[again:].lower():
            return begin, again
    return None
