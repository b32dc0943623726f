"""What the GPU tests' scripts share. They take it over with `from tests.gpu.device import *`."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

__all__ = ["SIMULATED", "contexts", "error_of", "in_thread", "kernel", "synchronizations", "threading"]

SIMULATED = "SIM_GPUS" in os.environ


def kernel(seconds):
    """Launches a kernel that keeps the current stream busy for so long, and returns at once."""
    torch.cuda._sleep(int(seconds * float(os.environ["TEST_GPU_CYCLES_PER_S"])))


def contexts():
    """The devices on which this process has a CUDA context."""
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


def synchronizations():
    """How often the main thread has waited for a GPU. Only the simulator counts that."""
    return sys.modules["_simgpu"].main_thread_synchronizations()


def error_of(call, *args):
    """The type and text of what the call raises, or else an empty string."""
    try:
        call(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def in_thread(call):
    """What the call returns in a new thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def measure_cycles_per_s():
    """The rate of the clock that `torch.cuda._sleep` counts."""
    cycles = 10**8
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The first kernel wakes the GPU from its idle clock rate.
    torch.cuda._sleep(5 * cycles)
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return cycles / (start.elapsed_time(end) / 1000)


if __name__ == "__main__":
    print(measure_cycles_per_s())
