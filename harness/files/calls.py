"""Finds the calls by which a script changes or reads a file, and lets a plug-in choose the path.

Uses the private `tempfile._mkstemp_inner`, which makes every named temporary file, numpy's private
`_datasource._file_openers`, which holds the `open` of `savetxt` and `loadtxt`, and `torch.jit._script`.
"""

import builtins
import bz2
import inspect
import io
import os
import pathlib
import re
import shutil
import sys
import tarfile
import tempfile
import threading
import urllib.request
import weakref
import zipfile
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from itertools import dropwhile, takewhile
from traceback import walk_stack
from typing import Any, Protocol

import torch
from torch.jit._script import RecursiveScriptModule, ScriptModule

from harness import frames
from harness.imports import when_imported
from harness.observe.loader import this_thread
from harness.patching import Function, around

# Takes the paths to use in place of the script's, or none to make the call as the script did.
Action = Callable[..., Any]


class Change(Enum):
    """What a call does to its paths."""

    SAVE = auto()
    # `open`, to write a binary file from its start; and to write text, append or update.
    OPEN_BINARY = auto()
    OPEN_TEXT = auto()
    FOLDER = auto()
    MOVE_OR_REMOVE = auto()

    @property
    def opens(self) -> bool:
        return self in (Change.OPEN_BINARY, Change.OPEN_TEXT)


class Read(Enum):
    """What a call wants of its path."""

    CHECKPOINT = auto()
    CONTENT = auto()
    STATUS = auto()
    LISTING = auto()


class Handler(Protocol):
    """All paths are absolute."""

    def change(self, kind: Change, paths: list[str], action: Action) -> Any: ...

    def path_to_read(self, kind: Read, path: str) -> str: ...


class FileCalls:
    """A package's files count only under a function whose name matches `savers`. The rest are its caches."""

    def __init__(self, handler: Handler, savers: re.Pattern[str]) -> None:
        self._handler, self._savers = handler, savers
        self._temporary: set[str] = set()
        self._locks: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        around(builtins, "open", io)(self._open)
        around(os, "open")(self._open_descriptor)
        for name in ("rename", "replace"):
            self._changes(Change.MOVE_OR_REMOVE, os, name, "src", "dst")
        for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
            self._changes(Change.MOVE_OR_REMOVE, owner, name, "path")
        self._changes(Change.MOVE_OR_REMOVE, shutil, "move", "src", "dst")
        self._changes(Change.FOLDER, os, "mkdir", "path")
        for name in ("copy", "copy2", "copyfile", "copytree"):
            self._changes(Change.SAVE, shutil, name, "dst")
        for name in ("link", "symlink"):
            self._changes(Change.SAVE, os, name, "dst")
        for archive in (tarfile.TarFile, zipfile.ZipFile):
            self._changes(Change.SAVE, archive, "extractall", "path", default=".")
        self._changes(Change.SAVE, urllib.request, "urlretrieve", "filename")
        for saver in (torch, torch.export, ScriptModule, RecursiveScriptModule):
            self._changes(Change.SAVE, saver, "save", "f")
        for owner in (torch, torch.export, torch.jit):
            self._reads(Read.CHECKPOINT, owner, "load")
        for name, kind in (("stat", Read.STATUS), ("listdir", Read.LISTING), ("scandir", Read.LISTING)):
            self._reads(kind, os, name)
        around(tempfile, "mkdtemp")(self._make_temporary)
        around(tempfile, "_mkstemp_inner")(self._make_temporary)
        self._reach_bound_names()
        self._install_in_packages()

    def may_wait(self) -> bool:
        """Whether the caller is the script's main line. With a lock held, it may hold up another process."""
        is_main = threading.current_thread() is threading.main_thread()
        is_locked = any(lock.is_locked for lock in self._locks)
        return is_main and not (is_locked or this_thread.is_fetching) and not is_by_harness()

    def _reach_bound_names(self) -> None:
        """These took the functions when they were imported. pathlib does so in Python 3.10."""
        vars(tarfile)["bltn_open"] = vars(bz2)["_builtin_open"] = open
        for name in ("open", "stat", "listdir", "scandir", "mkdir", "unlink", "rmdir", "rename", "replace"):
            if accessor := getattr(pathlib, "_normal_accessor", None):
                setattr(accessor, name, open if name == "open" else getattr(os, name))

    def _install_in_packages(self) -> None:
        """These write from native code, or took `open` when they were imported."""

        def patch(module: Any, saves: str, loads: str, kind: Read) -> None:
            self._changes(Change.SAVE, module, saves, "filename")
            self._reads(kind, module, loads)

        when_imported({
            "cv2": lambda module: patch(module, "imwrite", "imread", Read.CONTENT),
            "filelock": lambda module: around(module.BaseFileLock, "acquire")(self._acquire),
            "h5py": lambda module: around(module.File, "__init__")(self._open_hdf5),
            "numpy": lambda module: module.lib._datasource._file_openers._file_openers.update({None: open}),
            "safetensors": lambda module: self._reads(Read.CONTENT, module, "safe_open"),
            "safetensors.torch": lambda module: patch(module, "save_file", "load_file", Read.CHECKPOINT),
        })  # fmt: skip

    def _reads(self, kind: Read, owner: Any, name: str) -> None:
        around(owner, name)(partial(self._read, kind))

    def _changes(self, kind: Change, owner: Any, name: str, *parameters: str, default: Any = None) -> None:
        try:
            signature = inspect.signature(getattr(owner, name))
        except ValueError:  # Native code may not say.
            signature = inspect.signature(lambda filename, *args, **kwargs: None)

        @around(owner, name)
        def change(original: Function, *args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            is_by_fd = any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd"))

            def action(*paths: str) -> Any:
                call.arguments.update(zip(parameters, paths, strict=False))
                return original(*call.args, **call.kwargs)

            names = [call.arguments.get(parameter) or default for parameter in parameters]
            return action() if is_by_fd else self._change(kind, names, action)

    def _open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode) & set("wax+"):
            return self._read(Read.CONTENT, original, file, mode, *args, **kwargs)
        kind = Change.OPEN_BINARY if "b" in mode and set(mode) & set("wx") else Change.OPEN_TEXT
        return self._change(kind, [file], lambda path=file: original(path, mode, *args, **kwargs))

    def _open_descriptor(self, original: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        names = [path if flags & (os.O_WRONLY | os.O_RDWR) and kwargs.get("dir_fd") is None else None]
        return self._change(Change.OPEN_TEXT, names, lambda path=path: original(path, flags, *args, **kwargs))

    def _open_hdf5(self, original: Function, file: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        mode, *rest = args or [kwargs.pop("mode", "r")]
        self._open(lambda path, _: original(file, path, mode, *rest, **kwargs), name, f"{mode}b")

    def _change(self, kind: Change, names: list[Any], action: Action) -> Any:
        paths = [path for name in names if (path := _absolute(name))]
        outer = _outer_frames() if len(paths) == len(names) and not this_thread.is_fetching else None
        if outer is None or not self._is_for_script(outer):
            return action()
        # A data set that caches its samples meets other ones on each rank, and a temporary file is its own.
        is_temporary = all(is_within(path, self._temporary) for path in paths)
        return action() if is_temporary else self._handler.change(kind, paths, action)

    def _is_for_script(self, outer: list[Any]) -> bool:
        """The outermost function of a package decides, not counting its decorators."""
        for frame in reversed(outer):
            module, code = frame.f_globals.get("__name__", ""), frame.f_code
            if module.startswith(("importlib", "_frozen_importlib", "tempfile")):
                return False
            if frames.is_package(code.co_filename) and not _is_decorator(code):
                return bool(self._savers.search(f"{module}.{code.co_name}"))
        return True

    def _read(self, kind: Read, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not args and (key := next((key for key in ("f", "filename") if key in kwargs), None)):
            args = (kwargs.pop(key),)
        name = args[0] if args else "." if kind is Read.LISTING and not kwargs else None
        path = _absolute(name) if kwargs.get("dir_fd") is None else None
        if (
            path
            and not is_within(path, self._temporary)
            and (chosen := self._handler.path_to_read(kind, path)) != path
        ):
            args = (chosen, *args[1:])
        return original(*args, **kwargs)

    def _make_temporary(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        self._temporary.add(_absolute(made[1] if isinstance(made, tuple) else made) or os.devnull)
        return made

    def _acquire(self, original: Function, lock: Any, *args: Any, **kwargs: Any) -> Any:
        self._locks.add(lock)
        return original(lock, *args, **kwargs)


def is_by_harness() -> bool:
    """Whether the harness itself called the patched function that is running."""
    return _outer_frames() is None


def is_within(path: str, others: set[str]) -> bool:
    """Whether it is one of them, or below one."""
    while others and path and path not in others:
        path = path.rpartition(os.sep)[0]
    return path in others


def _absolute(name: Any) -> str | None:
    """None for a descriptor, an open file or a device, and once the working directory is gone."""
    with suppress(TypeError, FileNotFoundError):
        path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100 (`resolve` would ask the disk)
        return None if path.startswith(("/proc/", "/dev/")) and not path.startswith("/dev/shm/") else path
    return None


def _outer_frames() -> list[Any] | None:
    """Those between a patched function and the script. None if the harness made the call itself."""
    stack = (frame for frame, _ in walk_stack(sys._getframe()))
    callers = dropwhile(lambda frame: frame.f_globals.get("__name__") != around.__module__, stack)
    next(callers)
    outer = list(takewhile(lambda frame: not frames.is_script(frame.f_code.co_filename), callers))
    return None if any(frames.is_harness(frame.f_code.co_filename) for frame in outer) else outer


def _is_decorator(code: Any) -> bool:
    return bool(code.co_freevars and code.co_flags & inspect.CO_VARARGS)
