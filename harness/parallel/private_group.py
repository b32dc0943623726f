"""The harness's own process groups, which leave the script free to open the default one.

Uses the private `_timeout` of NCCL's options.
"""

from collections.abc import Iterable
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.context import RankContext
from harness.parallel import devices

# Ending a hang is the job of --hang-timeout. One rank may rightly keep the others waiting for hours.
TIMEOUT = timedelta(days=1)


class PrivateGroup:
    """Collectives over gloo for CPU tensors and NCCL for GPU tensors. Each backend opens at its first use."""

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self.rank, self.size = context.config.rank.rank, context.config.rank.world_size

    def all_reduce_async(self, tensor: Tensor) -> Any:
        return self._group(tensor).allreduce([tensor])

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these with rank 0's, unseen by autograd."""
        for tensor in tensors:
            dense = tensor.data.contiguous()
            self._group(dense).broadcast([dense.view(-1).view(torch.uint8)]).wait()
            tensor.data.copy_(dense)

    def all_gather(self, values: list[float]) -> Tensor:
        """A row for each rank."""
        table = torch.zeros(self.size, len(values), dtype=torch.float64, device="cpu")
        table[self.rank] = torch.tensor(values, dtype=torch.float64, device="cpu")
        self.all_reduce_async(table).wait()
        return table

    def _group(self, tensor: Tensor) -> Any:
        return self._gpu_group if tensor.is_cuda else self._cpu_group

    @cached_property
    def _cpu_group(self) -> Any:
        store = dist.PrefixStore("harness-gloo", self._context.store)
        group = dist.ProcessGroupGloo(store, self.rank, self.size, TIMEOUT)
        self._context.recorder.private_groups.append(group)
        return group

    @cached_property
    def _gpu_group(self) -> Any:
        if not devices.can_use_nccl(self._context):
            return self._cpu_group
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        store = dist.PrefixStore("harness-nccl", self._context.store)
        group = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
        self._context.recorder.private_groups.append(group)
        return group
