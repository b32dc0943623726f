"""The files of `harness.resume`: `step-N.pt`, each whole or absent, and readable with `weights_only=True`."""

import io
import os
import pickle
import random
import re
import sys
from pathlib import Path
from typing import Any

import torch
import torch.serialization  # Its `save` stays as it is when the harness replaces `torch.save`.

from harness.errors import Refusal, say

VERSION = 1
NAME = re.compile(r"step-(\d+)\.pt")
PARTIAL_NAME = "partial.tmp"


def newest_first(folder: Path) -> list[Path]:
    steps = {path: int(found[1]) for path in folder.glob("step-*.pt") if (found := NAME.fullmatch(path.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def write(folder: Path, content: dict[str, Any], keep: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path, partial = folder / f"step-{content['step']:08d}.pt", folder / PARTIAL_NAME
    try:
        with partial.open("wb") as file:
            torch.serialization.save({"v": VERSION, **content}, file)
            file.flush()
            os.fsync(file.fileno())
        # Found now, while the script can still be fixed, and not at the restart a day later.
        if foreign := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise Refusal(
                f"harness.resume cannot save {', '.join(foreign)}, which weights_only=True would not load. "
                "Keep to tensors, Python numbers, strings, lists and dicts."
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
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
    """A damaged file is set aside, not deleted. With only damaged ones, starting afresh is not our choice."""
    damaged = []
    for path in newest_first(folder):
        try:
            read(path)
        except (RuntimeError, EOFError, ValueError, KeyError, pickle.UnpicklingError):
            damaged.append(path)
            continue
        for bad in damaged:
            say(f"{bad} is damaged; going back to {path.name}")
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
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        raise Refusal(
            f"harness.resume cannot save {', '.join(foreign)} in `extra`. "
            "Keep to tensors, Python numbers, strings, lists and dicts."
        ) from None


def random_state() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    return state


def restore_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"].clone())
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].clone())
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


def is_sharded(part: object) -> bool:
    """Whether rank 0 holds only a share of it. By class names, so that no framework need be imported."""
    sharded = {"FullyShardedDataParallel", "FSDPModule", "ZeroRedundancyOptimizer", "DeepSpeedEngine"}
    sharded |= {"DTensor", "ShardedTensor", "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"}
    pieces = [part]
    if isinstance(part, torch.nn.Module):
        pieces += [*part.modules(), *part.parameters()]
    elif isinstance(part, torch.optim.Optimizer):
        pieces += [parameter for group in part.param_groups for parameter in group["params"]]
    return any(kind.__name__ in sharded for piece in pieces for kind in type(piece).__mro__)
