"""Tells whether weights on the CPU are finite. Those on a GPU stay unknown, since that would wait for it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def are_finite(weights: Iterable[Tensor]) -> bool | None:
    """Unknown also for shards, and for minus infinity, which may be a mask."""
    found: set[bool | None] = set()
    for each in weights:
        is_dense = type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided
        if not (is_dense and each.is_cpu and each.is_floating_point() and each.untyped_storage().size()):
            found.add(None)
        elif each.numel():
            low, high = each.detach().aminmax()
            found.add(bool(high < torch.inf) and (bool(low > -torch.inf) or None))
    return False if False in found else found == {True} or None


def behind(loss: Tensor) -> Iterator[Tensor]:
    """The parameters in its graph, of whichever model."""
    nodes: list[Any] = [loss.grad_fn]
    seen = set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            nodes += (each for each, _ in node.next_functions)
            if isinstance(weight := getattr(node, "variable", None), nn.Parameter):
                yield weight
