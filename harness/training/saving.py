"""Checkpoints are written once, whole or not at all, and can be loaded at once by every rank."""

import builtins
import io
import os
import socket
import stat
import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from harness.context import Context
from harness.training import callers
from harness.training.patching import Function, around, forked
from harness.training.peers import Peers
from harness.training.role import Role

# Taken before they are patched.
_replace, _unlink = os.replace, os.unlink


class Draft(io.BufferedWriter):
    """What `open(path, "wb")` gives: the file at `path` is replaced only when the new one is whole."""

    def __init__(self, name: Any, target: Path, temporary: Path) -> None:
        self._name, self._target, self._temporary = name, target, temporary
        self.publish_with: Callable[[Path, Function], None] = lambda _, publish: publish()
        # False while torch.save runs, which flushes on its way.
        self.flush_publishes = True
        self._pending = True
        try:
            super().__init__(io.FileIO(self._temporary, "wb"))
        except OSError as error:
            self._pending = False
            raise OSError(error.errno, error.strerror, os.fspath(name)) from None

    @property
    def name(self) -> Any:
        return self._name

    def flush(self) -> None:
        super().flush()
        # Who flushes expects others to see the file, and may write on.
        if self.flush_publishes and self._pending and not forked():
            self._publish()

    def close(self) -> None:
        self.flush_publishes = False
        super().close()
        if self._pending and not forked():
            try:
                self.publish_with(self._target, self._publish)
            finally:
                self.discard()

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is not None:
            self.discard()
        self.close()

    def discard(self) -> None:
        if self._pending:
            self._pending = False
            _unlink(self._temporary)

    def _publish(self) -> None:
        _put_in_place(self._temporary, self._target)
        self._pending = False


class Saving:
    def __init__(self, context: Context, role: Role, peers: Peers) -> None:
        self._context, self._role, self._peers = context, role, peers
        # The folder and suffix of each checkpoint, by which earlier runs' checkpoints are known too.
        self._kinds: set[tuple[Path, str]] = set()
        self._lonely_sites: set[int] = set()
        self._acting = False
        self._drafts: weakref.WeakSet[Draft] = weakref.WeakSet()

    def finish(self) -> None:
        """A file that the script never closed must still get its name."""
        for draft in list(self._drafts):
            if not draft.closed:
                draft.flush()

    def install(self) -> None:
        around(torch, "save")(self._save)
        if not self._context.options.observe:
            io.open = around(builtins, "open")(self._open)
        if self._role.manages:
            for name in ("replace", "rename", "remove", "unlink"):
                around(os, name)(self._tidy)

    def once(self, path: Path, action: Function) -> Any:
        """Rank 0 acts for all ranks that see its disk."""
        if not self._role.manages or self._acting:
            return action()

        def act() -> tuple[Any, str, int]:
            self._acting = True
            try:
                return action(), socket.gethostname(), _inode(path.parent)
            finally:
                self._acting = False

        result, host, folder = self._peers.once(str(path), act)
        return result if host == socket.gethostname() or folder == _inode(path.parent) else act()[0]

    def _save(self, original: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        progress = self._context.progress
        phase, progress.phase = progress.phase, "checkpoint"
        try:
            if isinstance(f, Draft):
                self._save_to_draft(f, lambda: original(obj, f, *args, **kwargs))
            elif self._context.options.observe or (target := _regular(f)) is None:
                original(obj, f, *args, **kwargs)
                if isinstance(name := getattr(f, "name", None) if hasattr(f, "write") else f, str | Path):
                    self._record(Path(name).absolute())
            else:
                self._kinds.add((target.parent, target.suffix))
                self.once(target, lambda: self._write(target, lambda to: original(obj, to, *args, **kwargs)))
        finally:
            progress.phase = phase

    def _write(self, target: Path, save: Function) -> None:
        temporary = self._beside(target)
        try:
            # Through a file object, since torch would name the archive's folder after the temporary file.
            with io.BufferedWriter(io.FileIO(temporary, "wb")) as file:
                save(file)
            _put_in_place(temporary, target)
        except BaseException:
            with suppress(OSError):
                _unlink(temporary)
            raise
        self._record(target)

    def _save_to_draft(self, draft: Draft, save: Function) -> None:
        def publish_once(target: Path, publish: Function) -> None:
            def publish_and_record() -> None:
                publish()
                self._record(target)

            self.once(target, publish_and_record)

        self._kinds.add((draft._target.parent, draft._target.suffix))
        draft.flush_publishes = False
        try:
            save()
        except BaseException:
            draft.discard()
            raise
        draft.publish_with, draft.flush_publishes = publish_once, True

    def _record(self, path: Path) -> None:
        self._context.log.write("checkpoint", step=self._context.progress.step, path=str(path))

    def _open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        own_group = torch.distributed.is_initialized() and not self._role.opened if mode == "wb" else True
        if own_group or args[:1] not in ((), (-1,)) or kwargs or (target := _regular(file)) is None:
            return original(file, mode, *args, **kwargs)
        # Packages have ways of their own with files.
        if callers.is_package(next(callers.frames()).f_code.co_filename):
            return original(file, mode, *args)
        self._drafts.add(draft := Draft(file, target, self._beside(target)))
        return draft

    def _beside(self, target: Path) -> Path:
        """Hidden from a script that looks for its latest checkpoint. What a kill leaves, a restart reuses."""
        context = self._context
        writer = f"{context.run_dir.absolute()} {context.placement.rank} {threading.current_thread().name}"
        names = (target.with_name(f".harness-{zlib.crc32(os.fsencode(writer)):08x}-{n}") for n in count())
        in_use = {draft._temporary for draft in self._drafts if draft._pending}
        return next(name for name in names if name not in in_use)

    def _tidy(self, original: Function, *paths: Any, **kwargs: Any) -> Any:
        """Renaming or removing a checkpoint must happen once, and after every rank has read it."""
        plain = not kwargs and all(isinstance(path, str | os.PathLike) for path in paths)
        if not (plain and self._role.manages and paths) or self._acting:
            return original(*paths, **kwargs)
        source, result = Path(os.path.realpath(paths[0])), Path(paths[-1]).absolute()
        if (source.parent, source.suffix) not in self._kinds:
            return original(*paths)
        self._kinds.add((result.parent, result.suffix))
        site = callers.site()
        if site not in self._lonely_sites and self._peers.meet(f"tidy/{self._peers.here()}", 0) is None:
            self._lonely_sites.add(site)

        def act() -> None:
            try:
                original(*paths)
            except FileNotFoundError:
                # Another rank may have been first, where ranks came by different ways.
                if self._peers.rank == 0 and site not in self._lonely_sites:
                    raise

        return self.once(source, act)


def _regular(file: Any) -> Path | None:
    """The real path, unless it is a pipe or a device, or in a folder that takes no new file."""
    if not isinstance(file, str | os.PathLike):
        return None
    path = Path(os.path.realpath(os.fsdecode(file)))
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        return None
    return path if os.access(path.parent, os.W_OK) and not os.fsdecode(file).startswith("/dev/") else None


def _put_in_place(temporary: Path, target: Path) -> None:
    with suppress(OSError):
        temporary.chmod(stat.S_IMODE(target.stat().st_mode))
    # Without this, a node that loses power can leave an empty file under the new name.
    with io.FileIO(temporary) as file, suppress(OSError):
        os.fsync(file.fileno())
    _replace(temporary, target)


def _inode(folder: Path) -> int:
    """Hosts that mount one file system see one number."""
    return folder.stat().st_ino if folder.exists() else 0
