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


def later_sum(values: list[Tensor], factor: float = 1.0) -> Callable[[], float]:
    arrived = None
    if values[0].is_cuda:
        # `.item()` on another thread would queue behind the next steps' kernels and hold up their launch.
        stream = torch.cuda.current_stream(values[0].device)
        values = [torch.stack([v.reshape(()).float() for v in values]).sum().to("cpu", non_blocking=True)]
        arrived = stream.record_event()

    def read() -> float:
        if arrived is not None:
            arrived.synchronize()
        return sum(value.item() for value in values) * factor

    return read


class Waits:
    """The time that a step spends waiting for other ranks, by the GPU's clock where there is one."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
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
        if self.device is None or self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))


def _seconds(began: Mark, ended: Mark) -> float:
    if isinstance(began, float) or isinstance(ended, float):
        return ended - began if type(began) is type(ended) else 0.0
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000
