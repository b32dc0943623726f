"""This host's GPUs, of any vendor."""

from dmon.probes import amd, nvidia
from dmon.probes.reading import GpuReading, bare_uuid


def read_gpus() -> list[GpuReading]:
    """NVIDIA's where there are any, since an AMD device beside those is only the host's display."""
    return nvidia.read_all() or amd.read_all()


def read_gpu(uuid: str, pci_address: str | None = None) -> GpuReading | None:
    """The GPU, or the partition of one, that torch knows by this UUID and this `domain:bus:device`.

    Indices cannot match them: each library has its own order, which CUDA_VISIBLE_DEVICES changes again.
    """
    return nvidia.read_one(bare_uuid(uuid)) or amd.read_one(bare_uuid(uuid), pci_address)
