"""Brings one-element tensors from a GPU to the log, without making the script wait.

`.item()` on the log's thread would queue behind the kernels of later steps, and break a CUDA graph's capture.
So a value is copied to pinned memory in its stream's order, and the log's thread watches that memory.
"""

import ctypes
import time
from collections.abc import Callable
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

from harness.patching import failed_probes, probe

# Allocated once, since allocating pinned memory synchronises. CUDA queues far fewer copies than this.
SLOTS = 1 << 16
# No float32 has this value, so a slot that holds it has not been written yet.
NOT_YET = -1e-300
POLL_S = 0.05


class ValueCopier:
    """A ring of pinned slots, for any of the process's GPUs and streams."""

    def __init__(self) -> None:
        self._numbers = count()
        self._latest = 0

    @cached_property
    def _ring(self) -> tuple[Tensor, "ctypes.Array[ctypes.c_double]"]:
        with torch.inference_mode(False):
            ring = torch.empty(SLOTS, dtype=torch.float64, device="cpu", pin_memory=True)
        return ring, (ctypes.c_double * SLOTS).from_address(ring.data_ptr())

    @probe("GPU value")
    def start(self, value: Tensor) -> Callable[[], float | None] | None:
        """Launch the copy of a float32, and return what waits for it."""
        if torch.cuda.is_current_stream_capturing():
            return None  # It has no value yet.
        with torch.cuda.device(value.device):
            ring, slots = self._ring
        number = self._latest = next(self._numbers)
        slots[number % SLOTS] = NOT_YET
        ring[number % SLOTS].copy_(value.double(), non_blocking=True)

        def read() -> float | None:
            # After an error on the GPU, which the clock's thread meets too, the copy never comes.
            while slots[number % SLOTS] == NOT_YET and "GPU clock" not in failed_probes:
                time.sleep(POLL_S)
            result: float = slots[number % SLOTS]
            return result if result != NOT_YET and self._latest - number < SLOTS else None

        return read
