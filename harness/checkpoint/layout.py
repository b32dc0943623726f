"""Finds out how the ranks hold the state between them, which decides how it is saved."""

import math
import zlib
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.state_dicts import Parts, named_parameters, tensors_in
from harness.sharded import is_dtensor, is_fsdp1, is_sharded

# Of each weight, this many values are compared between ranks.
SAMPLED = 4
# Replicas drift apart by rounding where kernels are not deterministic. Training moves a weight far more.
RELATIVE_DRIFT, ABSOLUTE_DRIFT = 1e-4, 1e-6


class Layout(Enum):
    """Checkpoints hold these values."""

    # Every rank has all of it, as under DDP.
    WHOLE = "whole"
    # Its tensors know which shard they are, as under FSDP and torch's tensor parallelism.
    SHARDED = "sharded"
    # Ranks hold different weights and nothing says how they belong together, as with a pipeline's stages.
    PER_RANK = "per rank"


@dataclass(frozen=True)
class Holding:
    """What one rank holds. Ranks with the same `place` in their meshes should have the same `values`."""

    is_sharded: bool
    names: int
    place: frozenset[object]
    values: list[float]


def holding(parts: Parts, states: dict[str, Any], with_values: bool) -> Holding:
    has_fsdp1 = any(map(is_fsdp1, parts.objects.values()))
    weights = {
        (name, key): weight
        for name, part in parts.objects.items()
        if with_values and not is_fsdp1(part)
        for key, weight in named_parameters(part).items()
        if not torch.nn.parameter.is_lazy(weight) and (is_dtensor(weight) or not is_sharded(weight))
    }
    return Holding(
        has_fsdp1 or any(map(is_sharded, tensors_in(states).values())),
        zlib.crc32(repr([(key, weight.shape) for key, weight in weights.items()]).encode()),
        frozenset(_place(weight) for weight in weights.values() if is_dtensor(weight)),
        [value for weight in weights.values() for value in _sample(weight)],
    )


def layout_of(holdings: list[Holding]) -> Layout:
    first_at: dict[object, Holding] = {}
    for own in holdings:
        if own.names != holdings[0].names or not _are_close(own, first_at.setdefault(own.place, own)):
            return Layout.PER_RANK
    return Layout.SHARDED if holdings[0].is_sharded else Layout.WHOLE


def _place(weight: Any) -> object:
    """Which shard this rank has. It is the same along a dimension of the mesh that only replicates."""
    mesh = weight.device_mesh
    indices = zip(mesh.get_coordinate() or (), weight.placements, strict=False)
    return mesh.shape, tuple(None if placement.is_replicate() else index for index, placement in indices)


def _sample(weight: Any) -> list[float]:
    local: Tensor = (weight.to_local() if is_dtensor(weight) else weight).detach()
    if local.is_meta or local.layout != torch.strided or not local.is_floating_point():
        return []
    flat = local.reshape(-1)
    return flat[:: len(flat) // SAMPLED + 1].float().tolist()


def _are_close(one: Holding, other: Holding) -> bool:
    return len(one.values) == len(other.values) and all(
        math.isclose(a, b, rel_tol=RELATIVE_DRIFT, abs_tol=ABSOLUTE_DRIFT) or math.isnan(a + b)
        for a, b in zip(one.values, other.values, strict=True)
    )
