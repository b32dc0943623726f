"""This host's GPUs, shown beside a live log that has no GPU readings of its own."""

import socket
import time
from dataclasses import asdict, replace

from dmon.snapshot import Snapshot
from dmon.words import short_host
from parsers.events import Gpu

READ_EVERY_S = 2.0


class LocalGpus:
    """Reads this host's GPUs every few seconds, and adds them to snapshots."""

    def __init__(self) -> None:
        self._gpus: tuple[Gpu, ...] = ()
        # Not at once: loading NVML would delay the first frame.
        self._read = time.monotonic() - READ_EVERY_S / 2

    def add_to(self, run: Snapshot) -> Snapshot:
        if run.format == "harness" or run.other_gpus or run.state not in ("running", "starting"):
            return run
        if time.monotonic() >= self._read + READ_EVERY_S:
            from dmon.probes.gpus import read_gpus

            # The job may well run elsewhere, so the rows say whose they are.
            host = f"this host ({short_host(socket.gethostname())})"
            self._gpus = tuple(Gpu(time=time.time(), host=host, **asdict(gpu)) for gpu in read_gpus())
            self._read = time.monotonic()
        return replace(run, other_gpus=self._gpus)
