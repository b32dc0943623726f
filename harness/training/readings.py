"""Numbers that are taken on the training thread and read on the log's, so that no GPU is waited for."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

# A moment on the host's clock, or a CUDA event.
Mark = Any
MOST_SPANS = 10_000


def keep(tensor: Any) -> Tensor | float:
    """A one-element tensor as it is now, since the script may change it in place."""
    if type(tensor) is Tensor and tensor.is_cpu:
        return tensor.item()
    tensor = tensor.detach()
    # A DTensor gives this rank's part, because completing it would be a collective.
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.item() if tensor.is_cpu else tensor.reshape(()).to(torch.float32, copy=True)  # type: ignore[no-any-return,unused-ignore]


def total(values: list[Any], factor: float = 1.0) -> float | Callable[[], float]:
    """The sum of kept values, times a factor."""
    if not isinstance(values[0], Tensor):
        return sum(values) * factor
    value = sum(values[1:], values[0])
    if not value.is_cuda:
        return lambda: value.item() * factor
    # `.item()` on the log's thread would queue behind the kernels of later steps.
    copy = value.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(value.device).record_event()

    def read() -> float:
        arrived.synchronize()
        return float(copy.item()) * factor

    return read


class Waits:
    """The time that a step spends waiting for other ranks, by the GPU's clock where there is one."""

    def __init__(self) -> None:
        self.gpu: torch.device | None = None
        self._spans: list[tuple[Mark, Mark]] = []
        self._began: Mark = None

    @property
    def running(self) -> bool:
        return self._began is not None

    def start(self) -> None:
        if self._began is None:
            self._began = self._mark()

    def stop(self) -> None:
        began, self._began = self._began, None
        if began is not None:
            self._spans.append((began, self._mark()))
            # A long evaluation's collectives must not pile up without end.
            del self._spans[:-MOST_SPANS]

    def take(self) -> Callable[[], float]:
        spans, self._spans = self._spans, []
        return lambda: math.fsum(_seconds(*span) for span in spans)

    def _mark(self) -> Mark:
        if self.gpu is None or torch.cuda.is_current_stream_capturing():
            return perf_counter()
        return torch.cuda.current_stream(self.gpu).record_event(torch.cuda.Event(enable_timing=True))


def _seconds(began: Mark, ended: Mark) -> float:
    if isinstance(began, float) or isinstance(ended, float):
        return ended - began if type(began) is type(ended) else 0.0
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000
