"""Times how long a step waits for the other ranks. The slowest rank is the one that waits least.

Uses `Work.wait`, in which every blocking collective ends, and torch's private
`DistributedDataParallel._sync_buffers` and `_execution_engine.queue_callback`.
"""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from harness.observe.recorder import Progress
from harness.patching import Function, around, probe

# A reading of the host's clock, or a CUDA event.
Timestamp = Any
# A long evaluation's collectives must not pile up without end.
MAX_SPANS = 10_000


class WaitProbe:
    """Collects a step's waits, by the GPU's clock where there is one."""

    def __init__(self, progress: Progress) -> None:
        self.gpu: torch.device | None = None
        self._progress = progress
        self._spans: list[tuple[Timestamp, Timestamp]] = []
        self._began: Timestamp = None

    @probe("wait")
    def install(self) -> None:
        if torch.distributed.is_available():
            around(torch.distributed.Work, "wait")(self.timed)
            # With BatchNorm, DDP's ranks synchronise before the forward pass, and wait there.
            around(DistributedDataParallel, "_sync_buffers")(self.timed)

    def timed(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        """Call a function that waits for other ranks."""
        if self._began is not None or torch.compiler.is_compiling():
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
            self._spans.append((began, self._now()))
            del self._spans[:-MAX_SPANS]

    @probe("wait")
    def take(self) -> Callable[[], float]:
        """The seconds waited since the last call, to be read on the log's thread."""
        spans, self._spans = self._spans, []
        return lambda: math.fsum(_seconds(*span) for span in spans)

    @probe("wait")
    def _start(self) -> None:
        self._progress.phase = "sync"
        if self._began is None:
            self._began = self._now()

    def _now(self) -> Timestamp:
        if self.gpu is None or torch.cuda.is_current_stream_capturing():
            return perf_counter()
        return torch.cuda.current_stream(self.gpu).record_event(torch.cuda.Event(enable_timing=True))


def _seconds(began: Timestamp, ended: Timestamp) -> float:
    if isinstance(began, float) or isinstance(ended, float):
        return ended - began if type(began) is type(ended) else 0.0
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000
