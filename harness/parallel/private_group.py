"""The harness's own process groups, which leave the script free to open the default one.

Uses the private `_timeout` of NCCL's options.
"""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.context import RankContext
from harness.parallel.gpu import shutdown
from harness.parallel.gpu.backend import BackendChoice

# Ending a hang is the job of --hang-timeout. One rank may rightly keep the others waiting for hours.
TIMEOUT = timedelta(days=1)


class PrivateGroup:
    """Collectives over gloo for CPU tensors and NCCL for GPU tensors. Each opens when it is first needed."""

    def __init__(self, context: RankContext, backends: BackendChoice) -> None:
        self._context, self._backends = context, backends
        self.rank, self.size = context.config.rank.rank, context.config.rank.world_size
        # Those that hold the weights.
        self.gpus: list[torch.device] = []
        self._nccl: Any = None

    @property
    def uses_nccl(self) -> bool:
        return self._nccl is not None

    def prepare_for(self, weights: list[Tensor]) -> None:
        """All ranks call this before they send any of these."""
        gpus = list(dict.fromkeys(weight.device for weight in weights if weight.is_cuda))
        is_new = not set(gpus) <= set(self.gpus)
        if not self.all_gather([is_new]).any():
            return
        self.gpus = list(dict.fromkeys(self.gpus + gpus))
        if self._backends.can_use_nccl("weights", self.gpus) and self._nccl is None:
            self._open_nccl()

    def may_overlap_backward(self) -> bool:
        """Two NCCL communicators can deadlock unless every rank runs their collectives in one order.

        The script's group may be used inside the backward pass, as by SyncBatchNorm. Buckets that are sent
        after the pass follow its collectives on the stream, and the script's next ones follow the buckets.
        """
        return self._nccl is None or dist.group.WORLD is None

    def all_reduce_async(self, tensor: Tensor) -> Any:
        return self._group(tensor).allreduce([tensor])

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these with rank 0's, unseen by autograd."""
        for tensor in tensors:
            dense = tensor.data.contiguous()
            self._group(dense).broadcast([dense.view(-1).view(torch.uint8)]).wait()
            tensor.data.copy_(dense)

    def all_gather(self, values: Sequence[float]) -> Tensor:
        """A row for each rank."""
        table = torch.zeros(self.size, len(values), dtype=torch.float64, device="cpu")
        table[self.rank] = torch.tensor(values, dtype=torch.float64, device="cpu")
        self.all_reduce_async(table).wait()
        return table

    def close(self, is_orderly: bool) -> None:
        """`is_orderly` if the other ranks close theirs now too. torch 2.6 can only abort."""
        group, self._nccl = self._nccl, None
        if group is not None and not (is_orderly and shutdown.ends_in_time(lambda: group.shutdown())):
            # Aborting needs no peer. Any sooner, the steps that are still queued would log wrong numbers.
            shutdown.at_exit(lambda: shutdown.ends_in_time(group.abort))

    def _group(self, tensor: Tensor) -> Any:
        return self._nccl if tensor.is_cuda and self._nccl is not None else self._gloo

    @cached_property
    def _gloo(self) -> Any:
        store = dist.PrefixStore("harness-gloo", self._context.store)
        group = dist.ProcessGroupGloo(store, self.rank, self.size, TIMEOUT)
        self._context.recorder.private_groups.append(group)
        return group

    def _open_nccl(self) -> None:
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        store = dist.PrefixStore("harness-nccl", self._context.store)
        self._nccl = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
        self._context.recorder.private_groups.append(self._nccl)
