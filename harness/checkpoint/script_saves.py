"""Makes a script's own `torch.save` and `open(path, "wb")` atomic, so a kill leaves no partial file."""

import builtins
import io
import os
import threading
import weakref
import zlib
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch

from harness import frames
from harness.checkpoint import atomic
from harness.context import RankContext
from harness.files.copies import is_copy
from harness.observe.saved_files import log_checkpoint
from harness.patching import Function, around


class AtomicFile(io.BufferedWriter):
    """What `open(path, "wb")` gives: the file at `path` is replaced only when the new one is whole."""

    def __init__(self, name: Any, target: Path, temporary: Path) -> None:
        self._name, self.target, self.temporary, self._pid = name, target, temporary, os.getpid()
        self.publish_with: Callable[[Function], None] = lambda publish: publish()
        # False while torch.save runs, which flushes on its way.
        self.flush_publishes = True
        self.is_pending = False
        try:
            super().__init__(io.FileIO(temporary, "wb"))
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(name)) from None
        self.is_pending = True

    @property
    def name(self) -> Any:
        return self._name

    def flush(self) -> None:
        super().flush()
        # A script that flushes expects others to see the file, and may go on writing.
        if self.flush_publishes and self.is_pending and self._pid == os.getpid():
            self.publish_with(self._publish)

    def close(self) -> None:
        self.flush_publishes = False
        super().close()
        if self.is_pending and self._pid == os.getpid():
            try:
                self.publish_with(self._publish)
            finally:
                self.discard()

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is not None:
            self.discard()
        self.close()

    def discard(self) -> None:
        if self.is_pending:
            self.is_pending = False
            atomic.unlink(self.temporary)

    def _publish(self) -> None:
        atomic.publish(self.temporary, self.target)
        self.is_pending = False


class AtomicSaves:
    """Patches the two functions. A script that has a process group of its own keeps the plain `open`."""

    def __init__(self, context: RankContext, has_own_group: Callable[[], bool]) -> None:
        self._config, self._recorder = context.config, context.recorder
        self._has_own_group = has_own_group
        self._files: weakref.WeakSet[AtomicFile] = weakref.WeakSet()

    def install(self) -> None:
        around(torch, "save")(self._save)
        around(builtins, "open", io)(self._open)

    def finish(self) -> None:
        """A file that the script never closed must still get its name."""
        for file in list(self._files):
            if not file.closed:
                file.flush()

    def _save(self, original: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        def save(file: Any) -> None:
            original(obj, file, *args, **kwargs)

        target = f.target if isinstance(f, AtomicFile) else _regular(f)
        if target is None and not is_copy(f):
            return save(f)
        progress = self._recorder.progress
        phase = progress.enter("checkpoint")
        try:
            if target is None:
                return save(f)
            if isinstance(f, AtomicFile):
                return self._save_to_open_file(f, save, obj)
            # Through a file object, since torch would name the archive's folder after the temporary file.
            return self._logged(target, lambda: atomic.write(target, self._temporary(target), save), obj)
        finally:
            progress.enter(phase)

    def _save_to_open_file(self, file: AtomicFile, save: Function, obj: object) -> None:
        file.flush_publishes, target = False, file.target
        try:
            save(file)
        except BaseException as error:
            log_checkpoint(self._recorder, target, error)
            file.discard()
            raise
        file.publish_with, file.flush_publishes = lambda publish: self._logged(target, publish, obj), True

    def _logged(self, target: Path, write: Function, obj: object) -> None:
        try:
            write()
        except Exception as error:
            log_checkpoint(self._recorder, target, error)
            raise
        log_checkpoint(self._recorder, target, saved=obj)

    def _open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_plain = mode == "wb" and args[:1] in ((), (-1,)) and not kwargs and not self._has_own_group()
        target = _regular(file) if is_plain else None
        # Packages have ways of their own with files.
        if target is None or frames.is_package(next(frames.callers()).f_code.co_filename):
            return original(file, mode, *args, **kwargs)
        self._files.add(opened := AtomicFile(file, target, self._temporary(target)))
        return opened

    def _temporary(self, target: Path) -> Path:
        """Hidden from a script that looks for its latest checkpoint. What a kill leaves, a restart reuses."""
        writer = f"{self._config.run_dir} {self._config.rank.rank} {threading.current_thread().name}"
        names = (target.with_name(f".harness-{zlib.crc32(os.fsencode(writer)):08x}-{n}") for n in count())
        in_use = {file.temporary for file in self._files if file.is_pending}
        return next(name for name in names if name not in in_use)


def _regular(file: Any) -> Path | None:
    """The real path, unless it is a pipe, a device, a rank's copy, or in a folder that takes no new file."""
    if not isinstance(file, str | os.PathLike) or is_copy(file):
        return None
    path = Path(os.path.realpath(os.fsdecode(file)))
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        return None
    return path if os.access(path.parent, os.W_OK) and not os.fsdecode(file).startswith("/dev/") else None
