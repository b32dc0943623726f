"""Has rank 0 alone do what a one-process script does to files: save, download, unpack, rename and remove."""

import inspect
import os
import socket
import tarfile
import time
import urllib.request
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from harness import frames
from harness.context import RankContext
from harness.parallel import guesses, trackers
from harness.parallel.mode import Mode
from harness.parallel.peers import Peers
from harness.patching import Function, around, unless_forked

# Ranks start within this long of each other, and a folder younger than that may be another rank's work.
START_SKEW_S = 60


class RankZero:
    """Patches the functions that would race if every rank called them."""

    def __init__(self, context: RankContext, mode: Mode, peers: Peers, source: guesses.Source) -> None:
        self._context, self._mode, self._peers, self._source = context, mode, peers, source
        # The folder and suffix of each checkpoint, by which earlier runs' checkpoints are known too.
        self._checkpoint_kinds: set[tuple[Path, str]] = set()
        # The call sites of renames and removals that not all ranks reach.
        self._partial_sites: set[int] = set()
        self._is_acting = False
        self._started_at = time.time()
        self._folders: set[object] = set()

    def install(self) -> None:
        self._watch_data_sets()
        around(urllib.request, "urlretrieve")(self._urlretrieve)
        around(tarfile.TarFile, "extractall")(self._extractall)
        around(zipfile.ZipFile, "extractall")(self._extractall)
        around(os, "mkdir")(self._mkdir)
        for name in ("replace", "rename", "remove", "unlink"):
            around(os, name)(self._rename_or_remove)
        if self._peers.rank > 0:
            trackers.disable(self._mode)

    def note_checkpoint(self, path: Path) -> None:
        self._checkpoint_kinds.add((path.parent, path.suffix))

    def run_once(self, path: Path, action: Function) -> Any:
        """Rank 0 acts on this path for all ranks that see its disk."""
        if not self._mode.is_active or self._is_acting:
            return action()

        def act() -> tuple[Any, str, int]:
            self._is_acting = True
            try:
                return action(), socket.gethostname(), _inode(path.parent)
            finally:
                self._is_acting = False

        result, host, folder = self._peers.run_on_rank0(str(path), act)
        return result if host == socket.gethostname() or folder == _inode(path.parent) else act()[0]

    def _watch_data_sets(self) -> None:
        inherited = Dataset.__init_subclass__.__func__  # type: ignore[attr-defined]

        def init_subclass(kind: Any, /, **kwargs: Any) -> None:
            inherited(kind, **kwargs)
            constructor = vars(kind).get("__init__")
            if inspect.isfunction(constructor) and "download" in inspect.signature(constructor).parameters:
                around(kind, "__init__")(self._data_set_init)

        Dataset.__init_subclass__ = classmethod(unless_forked(init_subclass, inherited))  # type: ignore[assignment,method-assign]

    def _data_set_init(self, original: Function, data: Any, *args: Any, **kwargs: Any) -> None:
        """With `download=True`, rank 0 goes first, and the others find the files in place."""
        given = inspect.signature(original).bind_partial(data, *args, **kwargs)
        given.apply_defaults()
        build, is_first = partial(original, data, *args, **kwargs), self._peers.rank == 0
        if downloads := self._mode.is_active and given.arguments["download"]:
            self._peers.run_on_rank0("download", build if is_first else lambda: None)
        if not (downloads and is_first):
            build()

    def _urlretrieve(self, original: Function, url: str, filename: Any = None, *args: Any, **kw: Any) -> Any:
        if filename is None:
            return original(url, filename, *args, **kw)
        return self.run_once(Path(filename).absolute(), lambda: original(url, filename, *args, **kw))

    def _extractall(self, original: Function, archive: Any, path: Any = ".", *args: Any, **kw: Any) -> None:
        self.run_once(Path(path or ".").absolute(), lambda: original(archive, path, *args, **kw))

    def _mkdir(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        """`if not exists(folder): makedirs(folder)` is a race among ranks."""
        is_first_try = path not in self._folders
        self._folders.add(path)
        try:
            original(path, *args, **kwargs)
        except FileExistsError:
            caller = next(f.f_code for f in frames.callers() if f.f_code.co_name not in ("makedirs", "mkdir"))
            if not (self._mode.is_active and is_first_try and frames.is_script(caller.co_filename)) or kwargs:
                raise
            folder = Path(os.fsdecode(path))
            if not (folder.is_dir() and folder.stat().st_ctime > self._started_at - START_SKEW_S):
                raise

    def _rename_or_remove(self, original: Function, *paths: Any, **kwargs: Any) -> Any:
        """For a checkpoint this must happen once, and after every rank has read it."""
        are_paths = paths and not kwargs and all(isinstance(path, str | os.PathLike) for path in paths)
        if not (are_paths and self._mode.is_active) or self._is_acting:
            return original(*paths, **kwargs)
        source = Path(os.path.realpath(paths[0]))
        if (source.parent, source.suffix) not in self._checkpoint_kinds:
            return original(*paths)
        self.note_checkpoint(Path(paths[-1]).absolute())
        site, peers = frames.call_site(), self._peers
        if site not in self._partial_sites and peers.all_gather(f"barrier/{peers.call_key()}", 0) is None:
            self._partial_sites.add(site)

        def act() -> None:
            try:
                original(*paths)
            except FileNotFoundError:
                # Another rank may have been first, if the ranks took different paths through the script.
                if peers.rank == 0 and site not in self._partial_sites:
                    raise

        return self.run_once(source, act)


def _inode(folder: Path) -> int:
    """Hosts that mount one file system see one number."""
    return folder.stat().st_ino if folder.exists() else 0
