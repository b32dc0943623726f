"""The files of `harness.resume`: `step-N.pt`, each whole or absent, and readable with `weights_only=True`.

Format 1 is that file alone. Format 2 has tensors in a folder `step-N.shards` beside it, which is written
first and whose checksums the file holds. State that every rank has whole is still saved in format 1.
"""

import io
import pickle
import re
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.serialization  # Its `save` stays as it is when the harness replaces `torch.save`.

from harness.checkpoint import atomic
from harness.errors import Refusal

VERSION = 2
NAME = re.compile(r"step-(\d+)\.pt")
PARTIAL_NAME = "partial.tmp"
CHUNK_BYTES = 1 << 20


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.pt"


def shards_of(path: Path) -> Path:
    return path.with_suffix(".shards")


def newest_first(folder: Path) -> list[Path]:
    steps = {path: int(found[1]) for path in folder.glob("step-*.pt") if (found := NAME.fullmatch(path.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def write(folder: Path, content: dict[str, Any], keep: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = path_of(folder, content["step"])
    save({"v": VERSION if "shards" in content else 1, **content}, path, folder / PARTIAL_NAME)
    for old in newest_first(folder)[keep:]:
        if old != path:
            with suppress(OSError):
                atomic.unlink(old)
    remove_stray_shards(folder)
    return path


def remove_stray_shards(folder: Path) -> None:
    """Those of a checkpoint that was deleted, or never finished."""
    for shards in folder.glob("step-*.shards"):
        if not shards.with_suffix(".pt").exists():
            shutil.rmtree(shards, ignore_errors=True)


def set_aside(path: Path, why: str) -> None:
    """Renamed, not deleted, so that the user can still look at it."""
    with suppress(OSError):
        path.replace(path.with_suffix(f".{why}"))
        shards_of(path).replace(path.with_suffix(f".{why}-shards"))


def save(value: object, path: Path, partial: Path) -> None:
    def fill(file: BinaryIO) -> None:
        torch.serialization.save(value, file)
        file.flush()
        # Found now, while the script can still be fixed, and not at the restart a day later.
        _refuse_objects(partial, "")

    # A script may have turned off the checksums by which damage is found.
    has_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        atomic.write(path, partial, fill)
    finally:
        torch.serialization.set_crc32_options(has_checksums)


def load(path: Path) -> Any:
    # Mapped, so that the ranks of a node share one copy in memory.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def read(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = load(path)
    if content["v"] > VERSION:
        raise Refusal(f"{path} has format {content['v']} and this harness reads {VERSION}. Upgrade dmon.")
    return content


def is_intact(path: Path) -> bool:
    """Reads all of the file, since torch checks none of the checksums that it writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            # A file from a script that had turned them off has zeros there.
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                return False
        read(path)
    except (PermissionError, MemoryError):
        raise
    except Exception:  # Damage shows as nearly any error, depending on where it is.
        return False
    return True


def has_checksum(path: Path, expected: int) -> bool:
    try:
        return checksum(path) == expected
    except PermissionError:
        raise
    except OSError:
        return False


def checksum(path: Path) -> int:
    value = 0
    with io.FileIO(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return value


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
