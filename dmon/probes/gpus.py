"""This host's GPUs, of any vendor."""

from dmon.probes import amd, nvidia
from dmon.probes.reading import GpuReading


def read_gpus() -> list[GpuReading]:
    """NVIDIA's where there are any, since an AMD device beside those is only the host's display."""
    return nvidia.read_all() or amd.read_all()


def read_gpu(uuid: str) -> GpuReading | None:
    """The GPU that torch knows by this UUID. Indices cannot match them: each library has its own order."""
    return nvidia.read_one(uuid) or next((gpu for gpu in amd.read_all() if gpu.uuid == uuid), None)
