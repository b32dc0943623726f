"""Counts the products in a loss's autograd graph, which holds what really ran, at its real shapes.

Uses torch's private `Node._input_metadata`, which describes an operator's outputs, and `_raw_saved_tensors`.
Neither unpacks a saved tensor, which would make activation checkpointing run a layer again.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.observe.autograd_graph import nodes_behind

_PRODUCT = re.compile(r"(?:Mm|Addmm|Bmm|Baddbmm|GroupedMm)Backward0")
_ATTENTION = re.compile(r"ScaledDotProduct\w+Backward0")
# Nodes that may hold products, or whose shapes are those of all ranks together, as DTensor's are.
_OPAQUE = re.compile(
    r"(?i)attention|attn|(?<!bi)linear|matmul|gemm|mmback|mlp|rnn|conv(?!ert)|scan|expert|moe|lora"
    r"|compiled|differentiablegraph|checkpoint|recompute|torchtensor"
)
# FSDP2 passes a layer's inputs through this one.
_PASSES_ON = "RegisterPostBackwardFunctionBackward"


@dataclass
class Graph:
    """What one backward pass and its forward pass do."""

    # By the type in which they are computed.
    flops: Counter[torch.dtype] = field(default_factory=Counter)
    # The elements of the matrices that take part in a product, and get no gradient.
    frozen_weights: int = 0
    # Some of its products cannot be seen, so that `flops` is of no use.
    is_opaque: bool = False
    dtypes: set[torch.dtype] = field(default_factory=set)
    # A compiled function's saved tensors cannot be seen: hooks have packed them, or torch is too old.
    hides_dtypes: bool = False
    devices: set[torch.device] = field(default_factory=set)


def read(outputs: list[Tensor]) -> Graph:
    graph = Graph()
    for node in nodes_behind(outputs):
        _add(graph, node)
    return graph


def _add(graph: Graph, node: Any) -> None:
    name, results = node.name(), node._input_metadata
    # A compiled function may give nothing but a 32-bit loss. What it keeps for its backward pass tells more.
    kept = [getattr(each, "data", None) for each in node._raw_saved_tensors] if "Compiled" in name else []
    seen = [each for each in kept if isinstance(each, Tensor)]
    graph.hides_dtypes |= bool(kept and not seen)
    graph.dtypes.update(each.dtype for each in (*results, *seen) if each.dtype.is_floating_point)
    graph.devices.update(each.device for each in results if hasattr(each, "device"))
    if any(each.is_nested_tensor for each in results):
        graph.is_opaque = True
    elif _PRODUCT.fullmatch(name):
        left, right = _shapes(node)[-2:]
        inner, shape = left[-1] if left else right[-2] if right else 0, results[0].shape
        # Each operand's gradient is one more product of the same size.
        graph.flops[results[0].dtype] += 2 * math.prod(shape) * inner * (1 + bool(left) + bool(right))
        graph.frozen_weights += inner * shape[-1] if left and not right else 0
    elif _ATTENTION.fullmatch(name):
        (query, key, value), shape = _shapes(node)[:3], results[0].shape
        keys, widths = (key or value or shape)[-2], (query or key or shape)[-1] + shape[-1]
        graph.flops[results[0].dtype] += 3 * 2 * math.prod(shape[:-1]) * keys * widths
    elif name == "ConvolutionBackward0" and not node._saved_transposed and (weight := _shapes(node)[1]):
        products = 2 + bool(_shapes(node)[0])
        graph.flops[results[0].dtype] += 2 * math.prod(results[0].shape) * math.prod(weight[1:]) * products
    elif _OPAQUE.search(name) or (name != _PASSES_ON and _is_custom_layer(node)):
        graph.is_opaque = True


def _shapes(node: Any) -> list[Any]:
    """Of its operands. None for one that gets no gradient."""
    return [None if each is None else each._input_metadata[at].shape for each, at in node.next_functions]


def _is_custom_layer(node: Any) -> bool:
    """An `autograd.Function` that is given a weight matrix."""
    weights = (getattr(each, "variable", None) for each, _ in node.next_functions)
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_custom and any(each is not None and each.ndim > 1 for each in weights)
