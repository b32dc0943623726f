"""`dmon record`: logs this node's GPUs, for a job that runs without the harness."""

import fcntl
import json
import os
import socket
import time
from dataclasses import asdict
from pathlib import Path

import psutil

from dmon.errors import InputError
from dmon.probes.gpus import read_gpus
from parsers.harness_log.parser import VERSION


class GpuRecorder:
    """Appends this host's readings to `gpus-<host>.jsonl`, which it locks against a second recorder."""

    def __init__(self, folder: Path) -> None:
        self.host = socket.gethostname()
        self.path = folder / f"gpus-{self.host}.jsonl"
        self.gpus = len(read_gpus())
        if not self.gpus:
            raise InputError(f"{self.host} shows no NVIDIA or AMD GPU. Run dmon record on the job's nodes.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            raise InputError(f"{self.path} cannot be written: {error.strerror}.") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "Run dmon record once on each node."
            raise InputError(f"{self.path} is already being recorded. {advice}") from None
        except OSError:
            pass  # Some cluster file systems have no locks.

    def record(self) -> None:
        memory, origin = psutil.virtual_memory(), {"time": time.time(), "host": self.host}
        gpus = [{name: v for name, v in asdict(gpu).items() if v is not None} for gpu in read_gpus()]
        ram = {"ram_used_bytes": memory.total - memory.available, "ram_total_bytes": memory.total}
        records = [{"event": "gpu", **origin, **gpu} for gpu in gpus]
        records.append({"event": "host", **origin, "v": VERSION, **ram, "cpu_pct": psutil.cpu_percent()})
        size = os.fstat(self._file.fileno()).st_size
        torn = size > 0 and os.pread(self._file.fileno(), 1, size - 1) != b"\n"
        self._file.write(("\n" * torn + "".join(json.dumps(record) + "\n" for record in records)).encode())
        # Only then is another host sure to see the lines.
        os.fsync(self._file.fileno())
