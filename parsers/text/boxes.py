"""Moves the step to the top of a box of `| name | value |` rows, which loggers sort by name."""

import re
from collections.abc import Iterator, Sequence
from itertools import compress, count

_BORDER = re.compile(rb"-{8,200}\s*")
_ROW = re.compile(rb"\|[^|]{1,80}\|[^|]{1,40}\|\s*")
_STEP_ROW = re.compile(rb"\| +(?:\w+/)?(?:global_)?(?:step|iter|iteration)s? +\|", re.IGNORECASE)
# Stable-Baselines3 lists its rows under groups, and charts all of them against this one.
_GROUP_ROW = re.compile(rb"\| (\w+/) +\| +\|\s*")
_TIMESTEPS_ROW = re.compile(rb"(?<=\|) +total[_ ]timesteps(?= +\|)")
_MAX_ROWS = 1000
# Lines are searched in groups, so that a large chunk is not copied whole.
_GROUP = 2000


class BoxSorter:
    """Holds a box's rows back until the line that follows them."""

    def __init__(self) -> None:
        # None outside a box.
        self._rows: list[tuple[bytes, int]] | None = None

    def feed(
        self, lines: list[bytes], numbers: Sequence[int], last: bool
    ) -> tuple[list[bytes], Sequence[int]]:
        # Where the rows of each box would begin.
        starts = [0] * (self._rows is not None) + [border + 1 for border in _borders(lines)]
        if not starts:
            return lines, numbers
        passed: list[bytes] = []
        passed_numbers: list[int] = []
        at = 0
        for start in starts:
            passed += lines[at:start]
            passed_numbers += numbers[at:start]
            at, rows = start, self._rows or []
            while at < len(lines) and len(rows) < _MAX_ROWS and _ROW.fullmatch(lines[at]):
                rows.append((lines[at], numbers[at]))
                at += 1
            self._rows = rows
            for line, number in self._take_rows() if at < len(lines) or last else ():
                passed.append(line)
                passed_numbers.append(number)
        return passed + lines[at:], [*passed_numbers, *numbers[at:]]

    def _take_rows(self) -> list[tuple[bytes, int]]:
        rows, self._rows = self._rows or [], None
        if any(_GROUP_ROW.fullmatch(line) for line, _ in rows):
            rows = list(_ungrouped(rows))
        return sorted(rows, key=lambda row: not _STEP_ROW.match(row[0]))


def _ungrouped(rows: list[tuple[bytes, int]]) -> Iterator[tuple[bytes, int]]:
    has_timesteps, group = any(_TIMESTEPS_ROW.search(line) for line, _ in rows), b""
    for line, number in rows:
        if heading := _GROUP_ROW.fullmatch(line):
            group = b"" if heading[1] in (b"train/", b"time/") else heading[1]
        elif _TIMESTEPS_ROW.search(line):
            yield _TIMESTEPS_ROW.sub(b" global_step", line), number
        elif not (has_timesteps and _STEP_ROW.match(line)):
            yield b"| " + group + line[1:].lstrip(), number


def _borders(lines: list[bytes]) -> Iterator[int]:
    for start in range(0, len(lines), _GROUP):
        if b"\n--------" in b"\n".join([b"", *(group := lines[start : start + _GROUP])]):
            yield from compress(count(start), map(_BORDER.fullmatch, group))
