"""Finds what makes the ranks train otherwise than one process would, and can be seen in a step.

Uses the private `_saved_reduction`, `_saved_self_sym_sizes` and `_saved_other` of autograd's nodes.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from harness.errors import Refusal
from harness.observe.hooks import Backward
from harness.observe.loss import SUM

# The terms of a loss are this few operations away from backward().
MAX_DEPTH = 8


def find(backward: Backward, roots: list[nn.Module], ranks: int, splits: bool) -> Iterator[str]:
    modules = (module for root in roots for module in root.modules() if module.training)
    if any(isinstance(m, _BatchNorm) and not isinstance(m, nn.SyncBatchNorm) for m in modules):
        yield "BatchNorm normalises each rank's samples by themselves, and not the global batch."
    rows, node = batch_rows(backward), getattr(backward.loss, "grad_fn", None)
    shapes = {p.shape for root in roots for p in root.parameters() if not nn.parameter.is_lazy(p)}
    if _sums(node, rows, shapes, 0, MAX_DEPTH):
        yield (
            f"the loss is a sum over the batch, and ranks average it, so it and its gradients are "
            f"1/{ranks} of one process's. With SGD, raise the learning rate to match."
        )
    elif splits and _sums(node, rows, shapes, rows * ranks, MAX_DEPTH):
        yield (
            f"the loss is a sum over this rank's {rows} samples, divided by {rows * ranks}. If that is the "
            f"batch size, the gradients are 1/{ranks} of one process's: divide by the batch's length."
        )


def batch_rows(backward: Backward) -> int:
    """Of the model's first input. 0 if none was seen."""
    return next((len(tensor) for tensor in backward.inputs if tensor.ndim), 0)


def refuse_optimized_batch(backward: Backward, optimized: list[Tensor], roots: list[nn.Module]) -> None:
    """For a step that reads a sharded loader."""
    in_modules = {id(parameter) for root in roots for parameter in root.parameters()}
    shapes = {tensor.shape for tensor in backward.inputs}
    if any(id(tensor) not in in_modules and tensor.shape in shapes for tensor in optimized):
        raise per_batch_refusal("an optimizer tunes a tensor of the batch's shape")


def per_batch_refusal(fact: str) -> Refusal:
    return Refusal(
        f"{fact}, and averaging would mix the gradients of different samples. Update that by hand, from "
        "torch.autograd.grad, or run on one rank."
    )


def _sums(node: Any, rows: int, shapes: set[Any], divisor: int, depth: int) -> bool:
    """A sum over one of the weights' `shapes` is a penalty. A division by `divisor` is looked through."""
    kind = type(node).__name__
    if getattr(node, "_saved_reduction", None) == SUM:
        return True
    if kind.startswith("SumBackward"):
        return (
            node._saved_self_sym_sizes[:1] == (rows,)
            and rows > 1
            and node._saved_self_sym_sizes not in shapes
        )
    if kind.startswith(("Mul", "Div")):
        other = node._saved_other
        # A count, or a GPU's tensor that cannot be read now, is taken to turn a sum into a mean.
        is_number = other is not None and (not isinstance(other, Tensor) or (other.is_cpu and not other.ndim))
        factor = abs(float(other.detach() if isinstance(other, Tensor) else other)) if is_number else None
        if kind.startswith("Div") and (factor is None or rows / 2 < factor != divisor):
            return False
        if kind.startswith("Mul") and factor is not None and factor * rows <= 1:
            return False
    elif not (depth and kind.startswith(("Add", "Sub", "Neg", "ToCopy"))) or kind.startswith("Addmm"):
        return False
    return depth > 0 and any(
        _sums(earlier, rows, shapes, divisor, depth - 1) for earlier, _ in node.next_functions
    )
