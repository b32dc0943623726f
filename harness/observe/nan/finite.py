"""Tells whether tensors are finite, with one synchronisation. Uses torch's private `_foreach_norm`."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from harness.sharded import local_tensors


@torch.no_grad()
def are_finite(tensors: list[Tensor], shared_on: torch.device | None) -> bool:
    """With `shared_on`, on all ranks. The 2-norm is the quickest, but may overflow by itself."""
    return any(_norm_is_finite(tensors, order, shared_on) for order in (2, torch.inf))


def _norm_is_finite(tensors: list[Tensor], order: float, shared_on: torch.device | None) -> bool:
    groups: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for local in [tensor] if type(tensor) is Tensor else local_tensors(tensor):
            values = local._values() if local.is_sparse else local
            if values.numel():
                groups[values.device, values.dtype].append(values)
    peaks = [torch.stack(torch._foreach_norm(group, order)).max() for group in groups.values()]
    if shared_on is not None and dist.is_initialized():
        device = torch.device("cuda") if dist.get_backend() == "nccl" else shared_on
        bad = sum((~peak.isfinite().to(device) for peak in peaks), torch.zeros((), device=device))
        dist.all_reduce(bad)
        return not bad.item()
    if len(peaks) > 1:
        peaks = [torch.stack([peak.to(peaks[0].device, torch.float64) for peak in peaks]).max()]
    return not peaks or math.isfinite(peaks[0].item())
