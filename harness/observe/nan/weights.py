"""Tells whether weights on the CPU are finite. Those on a GPU stay unknown, since that would wait for it."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from harness.observe.autograd_graph import nodes_behind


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
    for node in nodes_behind([loss]):
        if isinstance(weight := getattr(node, "variable", None), nn.Parameter):
            yield weight
