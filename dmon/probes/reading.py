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
