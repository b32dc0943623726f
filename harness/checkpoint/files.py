"""The files of `harness.resume`: `step-N.pt`, each whole or absent, and readable with `weights_only=True`."""

import io
import pickle
import re
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.serialization  # Its `save` stays as it is when the harness replaces `torch.save`.

from harness.checkpoint import atomic
from harness.errors import Refusal, notify

VERSION = 1
NAME = re.compile(r"step-(\d+)\.pt")
PARTIAL_NAME = "partial.tmp"


def newest_first(folder: Path) -> list[Path]:
    steps = {path: int(found[1]) for path in folder.glob("step-*.pt") if (found := NAME.fullmatch(path.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def write(folder: Path, content: dict[str, Any], keep: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path, partial = folder / f"step-{content['step']:08d}.pt", folder / PARTIAL_NAME

    def save(file: BinaryIO) -> None:
        torch.serialization.save({"v": VERSION, **content}, file)
        file.flush()
        # Found now, while the script can still be fixed, and not at the restart a day later.
        _refuse_objects(partial, "")

    atomic.write(path, partial, save)
    for old in newest_first(folder)[keep:]:
        if old != path:
            old.unlink()
    return path


def read(path: Path) -> dict[str, Any]:
    # Mapped, so that the ranks of a node share one copy in memory.
    content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if content["v"] > VERSION:
        raise Refusal(f"{path} has format {content['v']} and this harness reads {VERSION}. Upgrade dmon.")
    return content


def newest_readable(folder: Path) -> Path | None:
    """A damaged file is renamed, not deleted. If all are damaged, the user decides what to do."""
    damaged = []
    for path in newest_first(folder):
        try:
            read(path)
        except (RuntimeError, EOFError, ValueError, KeyError, pickle.UnpicklingError):
            damaged.append(path)
            continue
        for bad in damaged:
            notify(f"{bad} is damaged; going back to {path.name}")
            bad.replace(bad.with_suffix(".damaged"))
        return path
    if damaged:
        raise Refusal(f"no checkpoint in {folder} can be read. Move them away to start afresh.")
    return None


def to_bytes(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.serialization.save(value, buffer)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        _refuse_objects(io.BytesIO(data), " in `extra`")
        raise


def _refuse_objects(file: Path | BinaryIO, where: str) -> None:
    if foreign := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise Refusal(
            f"harness.resume cannot save {', '.join(foreign)}{where}, which weights_only=True would not "
            "load. Keep to tensors, Python numbers, strings, lists and dicts."
        ) from None
