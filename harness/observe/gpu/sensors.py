"""The `gpu` records: the driver's readings of the GPU that a rank trains on."""

import socket
import threading
from dataclasses import asdict

import torch

from dmon.probes.gpus import read_gpu
from harness.observe.recorder import Recorder
from harness.patching import probe

EVERY_S = 5.0


@probe("GPU sensor")
def start(recorder: Recorder, device: torch.device) -> None:
    """Log which GPU this is, and then its readings until the recorder ends."""
    uuid, stopped = str(torch.cuda.get_device_properties(device.index).uuid), threading.Event()
    recorder.log.write("info", device=str(device), gpu_uuid=f"GPU-{uuid}")
    recorder.before_end.append(stopped.set)
    # A thread of its own, because a failing GPU can keep its driver from answering.
    threading.Thread(target=_run, args=(recorder, uuid, stopped), name="harness-gpu", daemon=True).start()


@probe("GPU sensor")
def _run(recorder: Recorder, uuid: str, stopped: threading.Event) -> None:
    while True:
        if reading := read_gpu(uuid):
            recorder.log.write_now("gpu", host=socket.gethostname(), **asdict(reading))
        if stopped.wait(EVERY_S):
            return
