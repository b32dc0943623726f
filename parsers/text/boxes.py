"""Moves the step to the top of a box of `| name | value |` rows, which loggers sort by name."""

import re
from collections.abc import Iterator, Sequence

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
        if self._rows is None and not _has_border(lines):
            return lines, numbers
        passed: list[tuple[bytes, int]] = []
        for line, number in zip(lines, numbers, strict=True):
            if self._rows is not None and len(self._rows) < _MAX_ROWS and _ROW.fullmatch(line):
                self._rows.append((line, number))
                continue
            if self._rows:
                passed += self._take_rows()
            passed.append((line, number))
            self._rows = [] if line[:1] == b"-" and _BORDER.fullmatch(line) else None
        if last:
            passed += self._take_rows()
        return [line for line, _ in passed], [number for _, number in passed]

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


def _has_border(lines: list[bytes]) -> bool:
    return any(b"--------" in b"\n".join(lines[at : at + _GROUP]) for at in range(0, len(lines), _GROUP))
