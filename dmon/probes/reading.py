"""One reading of one GPU, of any vendor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuReading:
    """The fields of the log's `gpu` record. What the driver does not give is None."""

    index: int
    uuid: str | None = None
    name: str | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    util_pct: float | None = None
    temp_c: float | None = None
    power_w: float | None = None
    ecc_errors: int | None = None
    throttle: tuple[str, ...] | None = None
    # Set for a part of a GPU: "MIG", or AMD's mode, such as "CPX". The memory and the utilisation are then
    # that part's. The index, temperature, power, ECC errors and throttle reasons are the whole GPU's.
    partition: str | None = None


def bare_uuid(uuid: str) -> str:
    """As torch spells it, without the `GPU-` or `MIG-` that NVML puts in front."""
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
