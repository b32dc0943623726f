"""The `gpu` records: the driver's readings of the GPU that a rank trains on."""

import socket
import threading
from dataclasses import asdict
from itertools import chain, repeat
from typing import Any

import torch

from dmon.probes.gpus import read_gpu
from harness.observe.recorder import Recorder
from harness.patching import probe

EVERY_S = 5.0
# The first readings come sooner, since the first steps change the memory in use the most.
FIRST_WAITS_S = (0.5, 1.0, 2.0)


@probe("GPU sensor")
def start(recorder: Recorder, device: torch.device) -> None:
    """Log which GPU this is, and then its readings until the recorder ends."""
    gpu, stopped = torch.cuda.get_device_properties(device.index), threading.Event()
    uuid = f"GPU-{gpu.uuid}"
    recorder.log.write("info", device=str(device), gpu_uuid=uuid, gpu_total_bytes=gpu.total_memory)
    recorder.before_end.append(stopped.set)
    # A thread of its own, because a failing GPU can keep its driver from answering.
    arguments = (recorder, uuid, _pci_address(gpu), stopped)
    threading.Thread(target=_run, args=arguments, name="harness-gpu", daemon=True).start()


def _pci_address(gpu: Any) -> str | None:
    """None for a torch that does not give it."""
    if not hasattr(gpu, "pci_bus_id"):
        return None
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"


@probe("GPU sensor")
def _run(recorder: Recorder, uuid: str, pci_address: str | None, stopped: threading.Event) -> None:
    logged_uuid = uuid
    for wait_s in chain(FIRST_WAITS_S, repeat(EVERY_S)):
        if reading := read_gpu(uuid, pci_address):
            if reading.uuid and reading.uuid != logged_uuid:
                # Readings are matched to ranks by the driver's UUID, which on MIG and AMD is not torch's.
                logged_uuid = reading.uuid
                recorder.log.write("info", gpu_uuid=logged_uuid)
            recorder.log.write_now("gpu", host=socket.gethostname(), **asdict(reading))
        if stopped.wait(wait_s):
            return
