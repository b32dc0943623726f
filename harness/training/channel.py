"""The harness's own process groups. They are private, so a script can still open the default one."""

from collections.abc import Iterable
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.context import Context
from harness.training import devices

# Ending a hang is the job of --hang-timeout. One rank may rightly keep the others waiting for hours.
TIMEOUT = timedelta(days=1)


class Channel:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.rank, self.size = context.placement.rank, context.placement.world_size
        self.is_open = False

    def start_sum(self, tensor: Tensor) -> Any:
        return self._group(tensor).allreduce([tensor])

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these with rank 0's, unseen by autograd."""
        for tensor in tensors:
            dense = tensor.data.contiguous()
            self._group(dense).broadcast([dense.view(-1).view(torch.uint8)]).wait()
            tensor.data.copy_(dense)

    def gather(self, values: list[float]) -> Tensor:
        """A row for each rank."""
        table = torch.zeros(self.size, len(values), dtype=torch.float64, device="cpu")
        table[self.rank] = torch.tensor(values, dtype=torch.float64, device="cpu")
        self.start_sum(table).wait()
        return table

    def _group(self, tensor: Tensor) -> Any:
        return self._gpu_group if tensor.is_cuda else self._cpu_group

    @cached_property
    def _cpu_group(self) -> Any:
        store = dist.PrefixStore("harness-gloo", self._context.store)
        group = dist.ProcessGroupGloo(store, self.rank, self.size, TIMEOUT)
        self._context.groups.append(group)
        self.is_open = True
        return group

    @cached_property
    def _gpu_group(self) -> Any:
        if not devices.nccl_fits(self._context):
            return self._cpu_group
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        store = dist.PrefixStore("harness-nccl", self._context.store)
        group = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
        self._context.groups.append(group)
        return group
