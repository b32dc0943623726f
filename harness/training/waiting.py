"""Times how long a script that is distributed by itself waits for the other ranks.

A slow rank is the one that waits least. Leans on `Work.wait`, in which every blocking collective ends, on
`DistributedDataParallel._sync_buffers`, and on the autograd engine's `queue_callback`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from harness.context import Progress
from harness.training.patching import Function, around
from harness.training.readings import Waits


def install(waits: Waits, progress: Progress) -> None:
    def timed(original: Function, *args: Any, **kwargs: Any) -> Any:
        if waits.running or torch.compiler.is_compiling():
            return original(*args, **kwargs)
        phase, progress.phase = progress.phase, "sync"
        waits.start()
        try:
            return original(*args, **kwargs)
        finally:
            waits.stop()
            progress.phase = phase

    around(torch.distributed.Work, "wait")(timed)
    # With BatchNorm, DDP's ranks meet before the forward pass, and a late batch is waited for there.
    around(DistributedDataParallel, "_sync_buffers")(timed)


def start_when_gradients_are_ready(loss: Tensor, waits: Waits, progress: Progress) -> Any:
    """The first callback to be queued runs first, ahead of the one in which DDP waits for its buckets."""

    def ready() -> None:
        progress.phase = "sync"
        waits.start()

    engine = torch.autograd.Variable._execution_engine
    return loss.register_hook(lambda _: engine.queue_callback(ready))
