"""What a one-process script does to the world, done once and not once for each rank."""

import importlib.abc
import importlib.util
import inspect
import os
import sys
import tarfile
import time
import urllib.request
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import Dataset

from harness.training import callers
from harness.training.patching import Function, around
from harness.training.peers import Peers
from harness.training.role import Role
from harness.training.saving import Saving

# Each holds the class that makes the event file, under the name EventFileWriter.
TENSORBOARD_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
# Ranks start within this long of each other, and a folder younger than that may be another rank's work.
START_SKEW_S = 60


def install(role: Role, peers: Peers, saving: Saving) -> None:
    _download_once(role, peers, saving)
    _share_new_folders(role)
    if peers.rank > 0:
        _silence_wandb(role)
        sys.meta_path.insert(0, _SilenceTensorBoard(role))


def _download_once(role: Role, peers: Peers, saving: Saving) -> None:
    def rank_0_first(original: Function, data: Any, *args: Any, **kwargs: Any) -> None:
        asked = inspect.signature(original).bind_partial(data, *args, **kwargs)
        asked.apply_defaults()
        if role.manages and asked.arguments["download"]:
            # The others then find the files in place.
            peers.once("download", lambda: original(data, *args, **kwargs) if peers.rank == 0 else None)
            if peers.rank == 0:
                return
        original(data, *args, **kwargs)

    inherited = Dataset.__init_subclass__.__func__  # type: ignore[attr-defined]

    def watch(kind: Any, /, **kwargs: Any) -> None:
        inherited(kind, **kwargs)
        constructor = vars(kind).get("__init__")
        if inspect.isfunction(constructor) and "download" in inspect.signature(constructor).parameters:
            around(kind, "__init__")(rank_0_first)

    Dataset.__init_subclass__ = classmethod(watch)  # type: ignore[assignment,method-assign]

    @around(urllib.request, "urlretrieve")
    def retrieve(original: Function, url: str, filename: Any = None, *args: Any, **kwargs: Any) -> Any:
        if filename is None:
            return original(url, filename, *args, **kwargs)
        return saving.once(Path(filename).absolute(), lambda: original(url, filename, *args, **kwargs))

    def extract(original: Function, archive: Any, path: Any = ".", *args: Any, **kwargs: Any) -> None:
        saving.once(Path(path or ".").absolute(), lambda: original(archive, path, *args, **kwargs))

    around(tarfile.TarFile, "extractall")(extract)
    around(zipfile.ZipFile, "extractall")(extract)


def _share_new_folders(role: Role) -> None:
    """`if not exists(folder): makedirs(folder)` is a race among ranks."""
    began, made = time.time() - START_SKEW_S, set()

    @around(os, "mkdir")
    def mkdir(original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        first = path not in made
        made.add(path)
        try:
            original(path, *args, **kwargs)
        except FileExistsError:
            asker = next(f for f in callers.frames() if f.f_code.co_name not in ("makedirs", "mkdir"))
            excused = role.manages and first and not kwargs and callers.is_script(asker.f_code.co_filename)
            if not (
                excused and (folder := Path(os.fsdecode(path))).is_dir() and folder.stat().st_ctime > began
            ):
                raise


def _silence_wandb(role: Role) -> None:
    before = os.environ.get("WANDB_MODE")
    os.environ["WANDB_MODE"] = "disabled"

    def undo() -> None:
        if before is None:
            os.environ.pop("WANDB_MODE", None)
        else:
            os.environ["WANDB_MODE"] = before

    role.on_step_back.append(undo)


class _NoEvents:
    def __init__(self, logdir: Any, *_: Any, **__: Any) -> None:
        self._logdir = logdir

    def get_logdir(self) -> Any:
        return self._logdir

    def add_event(self, *_: Any) -> None:
        """Rank 0 writes the run's one event file."""

    flush = close = reopen = add_event


class _SilenceTensorBoard(importlib.abc.MetaPathFinder):
    """Waits for the script to import a writer, which takes seconds and may not be installed."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._awaited = set(TENSORBOARD_MODULES)

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in self._awaited:
            return None
        self._awaited.remove(name)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            around(spec.loader, "exec_module")(self._load)
        return spec

    def _load(self, original: Function, module: ModuleType) -> None:
        original(module)
        real = module.EventFileWriter
        vars(module)["EventFileWriter"] = lambda *a, **kw: (_NoEvents if self._role.manages else real)(
            *a, **kw
        )
