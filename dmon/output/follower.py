"""Gives each line of growing files once, also where a file is renamed, copied and truncated, or replaced."""

import contextlib
import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dmon.discovery.naming import read_name, unrotated, with_date_last
from dmon.output.file_pane import FilePane
from dmon.output.files import OutputFile

# A file that gains more lines than this at once is given over several rounds, which bounds the memory.
MAX_NEW_LINES = 100_000
# A place in a log is known by this many bytes before it, since a copy has another name and inode.
_MARK_BYTES = 256


class _Mark(NamedTuple):
    """How far a file has been given, and the bytes by which it is known under another name."""

    inode: int
    position: int
    first_bytes: bytes
    last_bytes: bytes


class Follower:
    """The first call gives each file's last lines, and later calls what has been added."""

    def __init__(self, rank: int | None, last_lines: int, whole_lines: bool) -> None:
        self._rank, self._last_lines, self._whole_lines = rank, last_lines, whole_lines
        # By the name that a log is written under, then by the name of each of its files.
        self._marks: dict[Path, dict[Path, _Mark]] = {}
        self._has_begun = False

    def read(self, files: Sequence[OutputFile]) -> list[tuple[int | None, list[str]]]:
        """Each log's rank and its new lines."""
        logs: dict[Path, list[OutputFile]] = {}
        for file in files:
            logs.setdefault(unrotated(file.path), []).append(file)
        tails = [(pieces[0].rank, self._read_log(path, pieces)) for path, pieces in logs.items()]
        self._has_begun = True
        return tails

    def _read_log(self, path: Path, pieces: list[OutputFile]) -> list[str]:
        before, texts = self._marks.get(path, {}), []
        marks: dict[Path, _Mark] = {}
        # Where one file was named, the lines that it gained just before its rotation are in another.
        unlisted = _rotated_beside(pieces[0]) if before and [each.path for each in pieces] == [path] else []
        for file in [*unlisted, *pieces]:
            with contextlib.suppress(OSError):
                inode = file.path.stat().st_ino
                pane = FilePane(file, self._rank if file.rank is None else None, self._whole_lines)
                position = self._position(pane, inode, before, is_rotated=file.path != path)
                if position is not None and file.path == path:
                    # A copy that was made a moment ago has given some of these lines.
                    position = max(
                        [position, *(each.position for each in marks.values() if _holds(pane, each))]
                    )
                if not self._has_begun:
                    lines, end = pane.before(pane.end, self._last_lines), pane.end
                elif position is None and file in unlisted:
                    continue
                elif (position or 0) > pane.end:
                    # A copy that is still being made.
                    marks |= {name: mark for name, mark in before.items() if name not in marks}
                    continue
                else:
                    lines = pane.after(position or 0, MAX_NEW_LINES)
                    end = lines[-1].end if len(lines) == MAX_NEW_LINES else pane.end
                marks[file.path] = _Mark(inode, end, *_bytes_up_to(pane, end))
                texts += [line.text for line in lines]
        self._marks[path] = marks or before
        return texts

    @staticmethod
    def _position(pane: FilePane, inode: int, marks: dict[Path, _Mark], is_rotated: bool) -> int | None:
        """Where the file's new lines begin. None for a file that has not been seen under any name."""
        # A new log may begin as the old one did, so only a rotated file can be the copy of another.
        known = [mark for mark in marks.values() if is_rotated or mark.inode == inode]
        same = [each for each in known if _holds(pane, each)]
        if is_rotated and not any(each.position for each in same):
            same += [
                each
                for each in known
                if each.position > pane.end
                and each.first_bytes.startswith(pane.bytes_between(0, _MARK_BYTES))
            ]
        return max((each.position for each in same if each.position or each.inode == inode), default=None)


def _holds(pane: FilePane, mark: _Mark) -> bool:
    return _bytes_up_to(pane, mark.position) == (mark.first_bytes, mark.last_bytes)


def _bytes_up_to(pane: FilePane, end: int) -> tuple[bytes, bytes]:
    return pane.bytes_between(0, min(end, _MARK_BYTES)), pane.bytes_between(max(end - _MARK_BYTES, 0), end)


def _rotated_beside(file: OutputFile) -> list[OutputFile]:
    """The newest of a file's rotated predecessors that is not compressed."""
    folder = file.path.parent
    beside = (path for path in folder.glob(f"{glob.escape(file.path.stem)}?*") if path.suffix != ".gz")
    rotated = sorted(
        (path for path in beside if path != file.path == unrotated(path)),
        key=lambda path: read_name(with_date_last(path), folder).order,
    )
    return [replace(file, path=path) for path in rotated[-1:]]
