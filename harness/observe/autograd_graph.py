"""Walks a loss's autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Each node once, breadth first, so that a caller can stop before the walk has gone deep."""
    nodes: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            nodes += (each for each, _ in node.next_functions)
