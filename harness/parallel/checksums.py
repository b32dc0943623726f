"""Checks that the ranks hold the same model, and keeps its buffers equal.

Uses torch's private `Module._non_persistent_buffers_set`.
"""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from harness.errors import Refusal
from harness.parallel.deferred import DeferredChecks
from harness.parallel.private_group import PrivateGroup

AVERAGED = ("running_mean", "running_var")
# Of a tensor's norm. It lets through the last bits in which different processors round, and no real drift.
TOLERANCE = 1e-4
TOLERANCE_IN_FLOAT64 = 1e-10


class Checksums:
    """Finds the tensors that differ between ranks, by their sums and norms."""

    def __init__(self, group: PrivateGroup, checks: DeferredChecks) -> None:
        self._group, self._checks = group, checks

    def differing(self, tensors: list[Tensor]) -> list[Tensor]:
        """Waits for the GPU."""
        found: list[int] = []
        self.compare(tensors, found.extend, may_wait=True)
        return [tensors[index] for index in found]

    def compare(self, tensors: list[Tensor], then: Callable[[list[int]], None], may_wait: bool) -> None:
        """Calls `then` with the indices of those that differ now. On GPUs, that can be some rounds later."""
        by_device: dict[torch.device, list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            by_device[tensor.device].append(index)
        order = [index for indices in by_device.values() for index in indices]
        tolerances = [TOLERANCE_IN_FLOAT64 if tensors[i].dtype == torch.float64 else TOLERANCE for i in order]

        def judge(figures: list[Tensor]) -> None:
            table = self._group.all_gather(torch.cat(figures).tolist()).nan_to_num(0, 0, 0)
            table = table.view(self._group.size, -1, 2)
            gaps = (table - table[0]).abs().amax(dim=(0, 2))
            allowed = table[0, :, 1] * table.new_tensor(tolerances)
            then(sorted(order[i] for i in (gaps > allowed).nonzero().flatten().tolist()))

        if tensors:
            rows = ([f for i in indices for f in _sum_and_norm(tensors[i])] for indices in by_device.values())
            self._checks.submit([torch.stack(row) for row in rows], judge, may_wait)


def _sum_and_norm(tensor: Tensor) -> tuple[Tensor, Tensor]:
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    # A GPU reduces half precision in float32 without making a copy.
    if values.dtype not in (torch.float16, torch.bfloat16, torch.float64):
        values = values.float()
    kind = torch.promote_types(values.dtype, torch.float32)
    return values.sum(dtype=kind), torch.linalg.vector_norm(values, dtype=kind)


def require_same_shapes(tensors: list[Tensor], group: PrivateGroup) -> None:
    sizes = [tensor.numel() for tensor in tensors]
    # A gradient is sent in its parameter's memory format.
    formats = sum(i for i, tensor in enumerate(tensors, start=1) if not tensor.is_contiguous())
    places = math.fsum(i * size for i, size in enumerate(sizes))
    table = group.all_gather([len(sizes), sum(sizes), places, formats])
    if not (table == table[0]).all():
        counts = ", ".join(f"{int(count):,}" for count in table[:8, 1].tolist())
        raise Refusal(
            f"the ranks train different parameters ({counts} values), so their gradients cannot be averaged. "
            "Build and freeze the same model on every rank, or pass --observe if they are meant to differ."
        )


def name_of(parameter: Tensor, roots: list[nn.Module]) -> str:
    names = (name for root in roots for name, other in root.named_parameters() if other is parameter)
    return next(names, f"a tensor of shape {tuple(parameter.shape)}")


class BufferSync:
    """Running statistics are averaged after each backward. Other buffers that change are broadcast."""

    def __init__(self, roots: list[nn.Module], group: PrivateGroup) -> None:
        self._group = group
        modules = {id(module): module for root in roots for module in root.modules()}.values()
        self._owners = [m for m in modules if next(m.buffers(recurse=False), None) is not None]
        self._changing = {
            (i, name)
            for i, module in enumerate(self._owners)
            for name, _ in module.named_buffers(recurse=False)
            if name in AVERAGED
        }

    def find_changing(self, checksums: Checksums, may_wait: bool) -> None:
        """Constant buffers, such as masks, can be large and are never sent."""
        buffers = {
            (i, name): buffer
            for i, module in enumerate(self._owners)
            for name, buffer in module.named_buffers(recurse=False)
            # What is not saved is a cache, which may rightly differ.
            if name not in module._non_persistent_buffers_set and buffer.layout == torch.strided
        }
        shapes = self._group.all_gather([len(buffers), sum(b.numel() for b in buffers.values())])
        if (shapes == shapes[0]).all():
            keys = list(buffers)
            checksums.compare(
                list(buffers.values()), lambda found: self._changing.update(keys[i] for i in found), may_wait
            )

    def copied(self) -> list[str]:
        """The buffers that follow rank 0, for a message."""
        names = ((type(self._owners[i]).__name__, name) for i, name in sorted(self._changing))
        return [f"{owner}.{name}" for owner, name in names if name not in AVERAGED]

    def sync(self) -> None:
        averaged, copied = defaultdict(list), []
        for i, name in sorted(self._changing):
            buffer = getattr(self._owners[i], name).data
            if name in AVERAGED:
                averaged[buffer.device, buffer.dtype].append(buffer)
            else:
                copied.append(buffer)
        for buffers in averaged.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers]).div_(self._group.size)
            self._group.all_reduce_async(flat).wait()
            parts = flat.split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [p.view(b.shape) for p, b in zip(parts, buffers, strict=True)])
        self._group.broadcast(copied)
