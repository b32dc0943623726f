"""A rank's private copies of files, for changes that must not reach the real ones."""

import atexit
import hashlib
import io
import os
import shutil
import socket
import weakref
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.files.calls import Action, Change, Read
from harness.patching import unless_forked
from harness.rank_config import RankConfig

FOLDER_PREFIX = ".copies-rank"
# Of a file's name, the end is kept: some writers choose the format by it.
KEPT_CHARACTERS = 40


class Copies:
    """They lie in a hidden folder of the run's until the rank exits. What a kill leaves, a restart clears."""

    def __init__(self, config: RankConfig) -> None:
        self._path = Path(config.run_dir, f"{FOLDER_PREFIX}{config.rank.rank}").absolute()
        self._open_files: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        # Registered before the script's own exit handlers, and so run after those, which may write.
        atexit.register(unless_forked(lambda: shutil.rmtree(self._path, ignore_errors=True)))

    @cached_property
    def _folder(self) -> Path:
        shutil.rmtree(self._path, ignore_errors=True)
        self._path.mkdir(parents=True, exist_ok=True)
        return self._path

    def of(self, path: str) -> str:
        digest = hashlib.blake2s(os.fsencode(path), digest_size=8).hexdigest()
        return f"{self._folder}{os.sep}{digest}-{Path(path).name[-KEPT_CHARACTERS:]}"

    def take(self, path: str) -> None:
        """Start the copy from the real file, if there is one."""
        self._drop(path)
        with suppress(OSError):
            shutil.copyfile(path, self.of(path))

    def stand_in(self, kind: Change, paths: list[str], action: Action, result: Any) -> Any:
        """The result of a change that another rank has made to the real paths."""
        if isinstance(result, Exception):
            raise result
        if kind.opens:
            result = self.change(kind, paths, action, [self.of(paths[-1])])
        for path in paths if kind is not Change.OPEN_TEXT else ():
            self._drop(path)
        return result

    def change(self, kind: Change, paths: list[str], action: Action, chosen: list[str]) -> Any:
        """Make the change to the chosen paths, each of which is the real one or its copy."""
        # A copy need not exist, and another rank may have been first to make or move a real path.
        must_work = kind.opens or (kind is Change.SAVE and chosen == paths)
        with nullcontext() if must_work else suppress(OSError):
            result = action(*chosen)
            if kind is Change.OPEN_TEXT and chosen != paths and isinstance(result, io.IOBase):
                self._open_files[result] = paths[-1]
            return result

    def give_up(self) -> None:
        """From here on, a log that is still open gets its lines appended to the real file."""
        for file, path in list(self._open_files.items()):
            if not (file.closed or file.readable()):
                file.flush()
                with suppress(OSError), io.FileIO(path, "a") as real:
                    os.dup2(real.fileno(), file.fileno(), inheritable=False)
        self._open_files.clear()

    def replace(self, path: str, other: str, content: bytes | None) -> str:
        """Where to read another rank's file in place of `path`. Its content serves if it is out of sight."""
        if content is not None:
            Path(self.of(path)).write_bytes(content)
        elif os.access(other, os.F_OK):
            self._drop(other)
            return other
        return self.to_read(Read.CONTENT, path)

    def to_read(self, kind: Read, path: str) -> str:
        is_real = kind is Read.LISTING and os.access(path, os.F_OK)
        return self.of(path) if not is_real and os.access(self.of(path), os.F_OK) else path

    def _drop(self, path: str) -> None:
        shutil.rmtree(self.of(path), ignore_errors=True)
        with suppress(OSError):
            Path(self.of(path)).unlink()


def disk_of(path: str) -> set[object]:
    """Two ranks see the same file if these overlap: on one host, or where its folder has one inode."""
    folder = Path(path).parent
    return {socket.gethostname(), os.lstat(folder).st_ino if os.access(folder, os.F_OK) else 0}


def is_copy(file: Any) -> bool:
    """For a path or an open file."""
    return FOLDER_PREFIX in str(file.name if hasattr(file, "write") and hasattr(file, "name") else file)
