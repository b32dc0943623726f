"""Proves that the ranks hold one model, and keeps their buffers alike."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from harness.errors import Refusal
from harness.training.channel import Channel

# Of a tensor's norm. It lets through the last bits in which unlike processors round, and no real drift.
TOLERANCE = 1e-4


def differing(tensors: list[Tensor], channel: Channel) -> list[int]:
    """Which of these differ between ranks, by their sums and norms."""
    if not tensors:
        return []
    figures = []
    for tensor in tensors:
        values = tensor.detach()
        values = torch.view_as_real(values) if values.is_complex() else values.float()
        figures.append(torch.stack([values.sum(), values.norm()]).to(tensors[0].device, torch.float32))
    table = channel.gather(torch.cat(figures).tolist()).nan_to_num(0, 0, 0).view(channel.size, -1, 2)
    gaps = (table - table[0]).abs().amax(dim=(0, 2))
    return (gaps > TOLERANCE * table[0, :, 1]).nonzero().flatten().tolist()


def require_same_shapes(tensors: list[Tensor], channel: Channel) -> None:
    sizes = [tensor.numel() for tensor in tensors]
    table = channel.gather([len(sizes), sum(sizes), math.fsum(i * size for i, size in enumerate(sizes))])
    if not (table == table[0]).all():
        counts = ", ".join(f"{int(count):,}" for count in table[:8, 1].tolist())
        raise Refusal(
            f"the ranks train different parameters ({counts} values), so their gradients cannot be averaged. "
            "Build and freeze the model alike on every rank, or pass --observe if they are meant to differ."
        )


def name_of(parameter: Tensor, roots: list[nn.Module]) -> str:
    names = (name for root in roots for name, other in root.named_parameters() if other is parameter)
    return next(names, f"a tensor of shape {tuple(parameter.shape)}")


class Buffers:
    """Running statistics are averaged after each backward. Other buffers that move follow rank 0."""

    def __init__(self, roots: list[nn.Module], channel: Channel) -> None:
        self._channel = channel
        modules = {id(module): module for root in roots for module in root.modules()}.values()
        self._owners = [m for m in modules if next(m.buffers(recurse=False), None) is not None]
        self._moving = {
            (i, name)
            for i, module in enumerate(self._owners)
            for name, _ in module.named_buffers(recurse=False)
            if name in ("running_mean", "running_var")
        }

    def find_moving(self) -> None:
        """Constant buffers, such as masks, can be large and never travel."""
        buffers = {
            (i, name): buffer
            for i, module in enumerate(self._owners)
            for name, buffer in module.named_buffers(recurse=False)
            # What is not saved is a cache, which may rightly differ. Leans on the private set of those.
            if name not in module._non_persistent_buffers_set and buffer.layout == torch.strided
        }
        shapes = self._channel.gather([len(buffers), sum(b.numel() for b in buffers.values())])
        if (shapes == shapes[0]).all():
            keys = list(buffers)
            self._moving.update(keys[i] for i in differing(list(buffers.values()), self._channel))

    def align(self) -> None:
        averaged, copied = defaultdict(list), []
        for i, name in sorted(self._moving):
            buffer = getattr(self._owners[i], name).data
            if name in ("running_mean", "running_var"):
                averaged[buffer.device, buffer.dtype].append(buffer)
            else:
                copied.append(buffer)
        for buffers in averaged.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers]).div_(self._channel.size)
            self._channel.start_sum(flat).wait()
            parts = flat.split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [p.view(b.shape) for p, b in zip(parts, buffers, strict=True)])
        self._channel.broadcast(copied)
