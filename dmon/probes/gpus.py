"""This host's GPUs, whoever made them."""

from dmon.probes import nvidia
from dmon.probes.reading import GpuReading


def read_gpus() -> list[GpuReading]:
    return nvidia.read_all()


def read_gpu(uuid: str) -> GpuReading | None:
    """The GPU that torch knows by this UUID. Indices cannot match them: each library has its own order."""
    return nvidia.read_one(uuid)
