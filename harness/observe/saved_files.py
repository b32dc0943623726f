"""Writes the records of a job's saves: what each file holds, and whether it is moved, copied or removed."""

import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness import frames, tensors
from harness.observe.nan import watch
from harness.observe.recorder import Recorder
from harness.patching import probe

# The keys under which a file holds a model, and not predictions or an optimizer's state alone.
WEIGHT_KEY = re.compile(r"weight|bias|model|params$|parameters", re.IGNORECASE)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A script rotates only its latest few checkpoints.
FOLLOWED_FILES = 16
# Bounds the time for a file that holds a long list, such as a data set.
MAX_ENTRIES, MAX_DEPTH = 1024, 8
# Two files of one size that end alike are the same. torch's archive ends with a checksum of each tensor.
COMPARED_BYTES = 1 << 16


@dataclass(frozen=True)
class SavedFile:
    """A file by its inode, which stays the same when it is renamed."""

    step: int
    inode: int


_followed: dict[Path, SavedFile] = {}
# The records of the saves whose copies have yet to be looked for.
_new: dict[Path, dict[str, Any]] = {}


@contextmanager
def logged_save(recorder: Recorder, file: Any, module: str, variable: str) -> Iterator[None]:
    """Around a library's save. What it saves is in this variable of the calling function of that module."""
    phase = recorder.progress.enter("checkpoint")
    # In that phase a plug-in is saving, and logs the file itself. The harness gives other ranks a copy.
    copies = sys.modules.get("harness.files.copies")
    logged = None if phase == "checkpoint" or (copies and copies.is_copy(file)) else file
    try:
        yield
    except Exception as error:
        log_checkpoint(recorder, logged, error)
        raise
    finally:
        recorder.progress.enter(phase)
    given = (frame.f_locals.get(variable) for frame in frames.callers_in(module))
    log_checkpoint(recorder, logged, saved=next(given, None))


@probe("checkpoint")
def log_checkpoint(
    recorder: Recorder, file: Any, error: BaseException | str | None = None, saved: Any = None, **fields: Any
) -> None:
    """`saved` is the object that the script has given to `torch.save`. `fields` join the record."""
    is_open = hasattr(file, "write")
    if not isinstance(name := getattr(file, "name", None) if is_open else file, str | Path):
        return
    path, step = Path(name).absolute(), recorder.progress.step
    if error:
        recorder.log.write("checkpoint_failed", step=step, path=str(path), error=reason_of(error))
        return
    fields |= {} if saved is None else _contents(saved)
    with suppress(OSError):
        status = path.stat()
        # A file that is still open has yet to be written to its end.
        fields |= {"inode": status.st_ino, "mtime": None if is_open else status.st_mtime}
        _follow(recorder, path, SavedFile(step, status.st_ino), fields.get("weights", True))
        if fields.get("weights"):
            _new[path] = fields
    recorder.log.write("checkpoint", step=step, path=str(path), **fields)


def reason_of(error: BaseException | str) -> str:
    """torch hides a full disk behind an error of its own."""
    cause = error if isinstance(error, OSError) else getattr(error, "__context__", None)
    return getattr(cause, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__


def _contents(saved: Any) -> dict[str, Any]:
    found = [*_tensors_in(saved, False, MAX_DEPTH)]
    by_device: dict[torch.device, list[Tensor]] = {}
    with torch.no_grad():
        for tensor, _ in found:
            by_device.setdefault(tensor.device, []).append(tensor.amax().float())
        peaks = [tensors.for_log(tensors.snapshot(torch.stack(each).max())) for each in by_device.values()]

    @cache
    def is_finite() -> bool | None:
        """Unknown for an infinity, which a mask may hold."""
        values = [peak() if callable(peak) else peak for peak in peaks]
        if any(value is not None and math.isnan(value) for value in values):
            return False
        return all(value is not None and value < math.inf for value in values or [None]) or None

    return {"weights": any(is_weight for _, is_weight in found), "finite": is_finite}


def _tensors_in(value: Any, is_weight: bool, depth: int) -> Iterator[tuple[Tensor, bool]]:
    """A single number is left out unless it is a weight, since NaN may be a score that is not yet known."""
    if isinstance(value, Tensor):
        is_weight |= isinstance(value, nn.Parameter) or (value.is_leaf and value.requires_grad)
        local = value.to_local() if hasattr(value, "to_local") else value
        is_dense = type(local) in (Tensor, nn.Parameter) and local.layout == torch.strided
        is_readable = is_dense and local.dtype in FLOATS and not (local.is_meta or local.is_nested)
        if is_readable and local.numel() > (not is_weight) and local.untyped_storage().size():
            yield local, is_weight
    elif isinstance(value, nn.Module):
        yield from _tensors_in(dict(enumerate(value.parameters())), True, 1)
    elif isinstance(value, Mapping) and depth:
        is_weight |= hasattr(value, "_metadata")  # Only a module's `state_dict` has it.
        for key, part in value.items():
            yield from _tensors_in(part, is_weight or bool(WEIGHT_KEY.search(str(key))), depth - 1)
    elif isinstance(value, list | tuple) and depth:
        for part in value[:MAX_ENTRIES]:
            yield from _tensors_in(part, is_weight, depth - 1)


def _follow(recorder: Recorder, path: Path, file: SavedFile, has_weights: bool) -> None:
    """A script renames a temporary file, or removes an old one, right after a save."""
    _log_moves(recorder, file.inode)
    _followed.pop(path, None)
    if has_weights:
        _followed[path] = file
    for oldest in [*_followed][:-FOLLOWED_FILES]:
        del _followed[oldest]
    for callbacks in (watch.at_next_step, recorder.before_end):
        if not any(isinstance(callback, _Look) for callback in callbacks):
            callbacks.append(_Look(recorder, is_last=callbacks is recorder.before_end))


@dataclass(frozen=True)
class _Look:
    """Looks for moves later. At a rank's end, the log takes only records that are written at once."""

    recorder: Recorder
    is_last: bool

    def __call__(self) -> None:
        probe("checkpoint")(_log_moves)(self.recorder, None, self.is_last)
        probe("checkpoint")(_log_copies)(self.recorder, self.is_last)


def _log_copies(recorder: Recorder, at_once: bool) -> None:
    """A script keeps its best model by copying the file that it has just saved, in the same folder."""
    write = recorder.log.write_now if at_once else recorder.log.write
    while _new:
        path, fields = _new.popitem()
        with suppress(OSError, KeyError):
            step = _followed[path].step
            for copy, status in _copies_of(path):
                if copy not in _followed or _followed[copy].step != step:
                    _followed[copy] = SavedFile(step, status.st_ino)
                    own = {"inode": status.st_ino, "mtime": status.st_mtime}
                    write("checkpoint", step=step, path=str(copy), **fields | own)


def _copies_of(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    saved = path.stat()
    with os.scandir(path.parent) as entries:
        for entry in islice(entries, MAX_ENTRIES):
            with suppress(OSError):  # Another rank may remove it.
                status, other = entry.stat(follow_symlinks=False), Path(entry.path)
                is_alike = status.st_size == saved.st_size and status.st_ctime >= saved.st_ctime
                if is_alike and other != path and _end_of(other) == _end_of(path):
                    yield other, status


def _end_of(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - COMPARED_BYTES, 0))
        return file.read()


def _log_moves(recorder: Recorder, new_inode: int | None, at_once: bool = False) -> None:
    gone = {path: file for path, file in [*_followed.items()] if _inode(path) != file.inode}
    for path in gone:
        del _followed[path]
    for path, file in gone.items():
        # A new file may get the inode of one that was removed.
        moved = None if file.inode == new_inode else _find(path, file.inode)
        if moved:
            _followed[moved] = file
        write = recorder.log.write_now if at_once else recorder.log.write
        place = {"path": str(path), "to": moved and str(moved)}
        write("checkpoint_moved", step=recorder.progress.step, saved_step=file.step, **place)


def _find(path: Path, inode: int) -> Path | None:
    """Under another name in its folder, or under its own name in a folder that was renamed."""
    with suppress(OSError):
        folders = (each / path.name for each in path.parent.parent.iterdir())
        places = chain(path.parent.glob("*"), folders)
        return next((place for place in places if _inode(place) == inode), None)
    return None


def _inode(path: Path) -> int | None:
    with suppress(OSError):
        return os.lstat(path).st_ino
    return None
