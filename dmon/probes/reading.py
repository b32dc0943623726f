"""One reading of one GPU, of any vendor."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

# Above this share of the GPU, one long batch or a fragmented heap is enough to end the job.
HIGH_SHARE = 0.95
# An alert ends after this many normal readings of its GPU.
READINGS_TO_CLEAR = 3
# A busy GPU is normally at its power cap, and the other reasons are no fault either.
_HARMLESS = re.compile("power[_ ]?cap|idle|setting|sync[_ ]boost", re.IGNORECASE)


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


def throttle_faults(reasons: Iterable[str] | None) -> list[str]:
    return [reason for reason in reasons or () if not _HARMLESS.search(reason)]


def bare_uuid(uuid: str) -> str:
    """As torch spells it, without the `GPU-` or `MIG-` that NVML puts in front."""
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
