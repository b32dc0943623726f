"""Moves tensors between the parts and a checkpoint, for each way in which ranks can hold them.

Sharded tensors go through torch.distributed.checkpoint, which also shards them anew for other ranks.
"""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint import files
from harness.checkpoint.layout import Layout
from harness.checkpoint.state_dicts import KeyPath, Parts, dotted, map_tensors, tensors_in
from harness.errors import Refusal
from harness.rank_info import RankInfo
from harness.sharded import is_dtensor, is_fsdp1, is_sharded, local_tensors


def write(layout: Layout, folder: Path, states: dict[str, Any], rank: RankInfo) -> dict[str, int]:
    """On every rank. Returns the checksums of its share of the files."""
    if layout is Layout.WHOLE or (layout is Layout.PER_RANK and rank.rank == 0):
        return {}
    if layout is Layout.PER_RANK:
        own = folder / f"rank{rank.rank}.pt"
        files.save(outline(layout, states), own, own.with_suffix(".tmp"))
        return {own.name: files.checksum(own)}
    import torch.distributed.checkpoint as dcp

    tensors = {dotted(path): _reduced(tensor) for path, tensor in tensors_in(states).items()}
    try:
        # Of a tensor that is not sharded, such as BatchNorm's statistics, rank 0's is saved.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        metadata = dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), planner=planner)
    except dcp.CheckpointException as failed:
        raise next(iter(failed.failures.values()))[0] from None
    # In this order, each rank reads back the file that it has just written.
    written = {each.relative_path for each in metadata.storage_data.values()}
    names = [*sorted(written, key=lambda name: (len(name), name)), ".metadata"]
    return {name: files.checksum(folder / name) for name in names[rank.rank :: rank.world_size]}


def outline(layout: Layout, states: dict[str, Any]) -> dict[str, Any]:
    """What the checkpoint's main file holds of the parts: rank 0's, without the values if sharded."""
    if layout is Layout.SHARDED:
        return map_tensors(states, lambda _, t: torch.empty(t.size(), dtype=t.dtype, device="meta"))  # type: ignore[no-any-return]
    if layout is Layout.PER_RANK:
        return map_tensors(states, lambda _, t: local_tensors(t)[0])  # type: ignore[no-any-return]
    return states


def load(path: Path, content: dict[str, Any], parts: Parts, rank: int) -> None:
    """On every rank."""
    layout, saved = Layout(content.get("layout", "whole")), content["parts"]
    if layout is Layout.PER_RANK and rank > 0:
        saved = files.load(files.shards_of(path) / f"rank{rank}.pt")
    for name, part in parts.objects.items():
        if is_fsdp1(part) and layout is not Layout.SHARDED:
            raise Refusal(
                f"{path} was saved without FullyShardedDataParallel, and cannot be loaded into it. "
                "Wrap the model as it was then, or start a run with another --name."
            )
        parts.load(name, _read_part(path, layout, name, saved[name], parts))


def _read_part(path: Path, layout: Layout, name: str, saved: Any, parts: Parts) -> Any:
    counterpart, is_module = parts.counterparts(name), isinstance(parts.objects[name], nn.Module)

    def target(key: KeyPath, tensor: Tensor) -> Any:
        like: Any = counterpart(key)
        # A moment is sharded as its parameter is, but the count of steps is a plain number.
        if like is None or not is_sharded(like) or (tensor.dim() == 0 and key[-1] == "step"):
            if layout is Layout.SHARDED:
                return torch.empty_like(tensor, device="cpu")
            # A module copies the values. Anything else might keep them, still mapped to a file that will go.
            return tensor if is_module else copy.deepcopy(tensor)
        if not is_dtensor(like):
            return like
        if layout is Layout.SHARDED and is_module:
            return like  # In place, since a GPU may have no room for its shards twice.
        return _as_dtensor(tensor, like, layout)

    state = map_tensors(saved, target, name)
    if layout is Layout.SHARDED:
        _fill({dotted(key): tensor for key, tensor in tensors_in(state, name).items()}, path)
    return state


def _as_dtensor(saved: Tensor, like: Any, layout: Layout) -> Tensor:
    """Sharded as `like` is. One of another shape, such as Adafactor's row means, is replicated."""
    from torch.distributed import tensor as dtensor

    mesh, shape = like.device_mesh, like.to_local().shape if layout is Layout.PER_RANK else like.shape
    if saved.shape != shape:
        values = (
            torch.empty_like(saved, device=like.device) if saved.is_meta else saved.to(like.device, copy=True)
        )
        return dtensor.DTensor.from_local(values, mesh, [dtensor.Replicate()] * mesh.ndim)
    if layout is Layout.WHOLE:
        return dtensor.distribute_tensor(saved.to(like.device, copy=True), mesh, like.placements)
    result: Any = torch.empty_like(like.detach(), dtype=saved.dtype)
    if layout is Layout.PER_RANK:
        result.to_local().copy_(saved)
    return result  # type: ignore[no-any-return]


def _fill(tensors: dict[str, Tensor], path: Path) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is ")  # One rank needs no process group.
            dcp.load(tensors, storage_reader=dcp.FileSystemReader(files.shards_of(path)))
    except dcp.CheckpointException as failed:
        raise Refusal(f"{path} cannot be loaded: {next(iter(failed.failures.values()))[0]}") from None


def _reduced(tensor: Any) -> Any:
    """torch would save one rank's term of a sum that is still spread over the ranks."""
    if not (is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements)):
        return tensor
    from torch.distributed.tensor import Replicate

    return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
