"""Times how long a step waits for the other ranks. The slowest rank is the one that waits least.

A blocking NCCL call returns no `Work`, so `ProcessGroup`'s methods are timed as well as `Work.wait`. Uses
torch's private `DistributedDataParallel._sync_buffers`, `queue_callback` and `_current_graph_task_id`.
"""

import re
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from harness.observe.clock import Duration
from harness.observe.recorder import Progress
from harness.patching import Function, around, probe, uncompiled

COLLECTIVE = re.compile(r"_?(all|reduce|gather|scatter|broadcast|(monitored_)?barrier|send|recv|end_coal)")


class WaitProbe:
    """Sums a step's waits in `total`."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self.total = progress, Duration()
        self._began: Any = None

    @probe("wait")
    def install(self) -> None:
        if dist.is_available():
            for kind in (dist.ProcessGroup, *dist.ProcessGroup.__subclasses__()):
                for name in filter(COLLECTIVE.match, list(vars(kind))):
                    around(kind, name)(uncompiled(self.timed))
            around(dist.Work, "wait")(uncompiled(self.timed))
            # With BatchNorm, DDP's ranks synchronise before the forward pass, and wait there.
            around(DistributedDataParallel, "_sync_buffers")(self.timed)

    def timed(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        """Call a function that waits for other ranks. On a thread that saves, say, that holds up no step."""
        is_skipped = self._began is not None or torch.compiler.is_compiling()
        if is_skipped or (get_ident() != self._progress.thread and torch._C._current_graph_task_id() < 0):
            return function(*args, **kwargs)
        phase = self._progress.phase
        self._start()
        try:
            return function(*args, **kwargs)
        finally:
            self.stop()
            self._progress.phase = phase

    @probe("wait")
    def start_after_gradients(self, loss: Tensor) -> RemovableHandle:
        """The first callback to be queued runs first, ahead of the one in which DDP waits for its buckets."""
        queue_callback = torch.autograd.Variable._execution_engine.queue_callback
        return loss.register_hook(lambda _: queue_callback(self._start))  # type: ignore[no-any-return]

    @probe("wait")
    def stop(self) -> None:
        began, self._began = self._began, None
        if began is not None:
            self._progress.clock.mark(began, self.total)

    @probe("wait")
    def take(self) -> Any:
        """The seconds waited since the last call."""
        total, self.total = self.total, Duration()
        return self._progress.clock.read(total)

    @probe("wait")
    def _start(self) -> None:
        self._began = self._began or self._progress.clock.mark()
        self._progress.phase = "sync"
