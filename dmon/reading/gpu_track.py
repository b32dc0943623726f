"""One GPU's readings over time."""

import math
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from dmon.reading.columns import Columns
from parsers.events import Gpu

GPU_TIME, USED, TOTAL, UTIL, TEMP, POWER, ECC, THROTTLE = range(8)


@dataclass(frozen=True)
class GpuView:
    host: str | None
    index: int
    uuid: str | None = None
    name: str | None = None
    used_bytes: float | None = None
    total_bytes: float | None = None
    util_pct: float | None = None
    temp_c: float | None = None
    power_w: float | None = None
    ecc_errors: float | None = None
    throttle: tuple[str, ...] = ()


class GpuTrack(Columns):
    def __init__(self, first: Gpu, host: str | None, rank: int | None) -> None:
        super().__init__(8)
        self.host, self.index, self.uuid, self.name = host, first.index, first.uuid, first.name
        # The rank whose log holds these readings, if any.
        self.rank = rank
        # The THROTTLE column indexes this list.
        self.throttles: list[tuple[str, ...]] = [()]
        self.clock_offset = 0.0

    def add(self, readings: list[Gpu]) -> None:
        rows = []
        for gpu in readings:
            if (reasons := tuple(gpu.throttle or ())) not in self.throttles:
                self.throttles.append(reasons)
            sensors = (gpu.used_bytes, gpu.total_bytes, gpu.util_pct, gpu.temp_c, gpu.power_w, gpu.ecc_errors)
            rows.append((gpu.time, *sensors, self.throttles.index(reasons)))
        self.append(np.array(rows, dtype=np.float64).T)

    def rows_until(self, time: float) -> int:
        return len(self) if time == math.inf else bisect_right(self.data[GPU_TIME], time - self.clock_offset)

    def view(self, time: float) -> GpuView | None:
        if not (count := self.rows_until(time)):
            return None
        _, *sensors, throttle = self.data[:, count - 1].tolist()
        used, total, util, temp, power, ecc = (value if math.isfinite(value) else None for value in sensors)
        reasons = self.throttles[int(throttle)]
        return GpuView(
            self.host, self.index, self.uuid, self.name, used, total, util, temp, power, ecc, reasons
        )


def bare_uuid(uuid: str) -> str:
    """torch leaves out the `GPU-` that NVML puts in front."""
    return uuid.removeprefix("GPU-").removeprefix("MIG-")
