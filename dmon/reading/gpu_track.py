"""One GPU's readings over time."""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from dmon.reading.columns import Columns
from dmon.reading.life import Life
from parsers.events import Gpu

GPU_TIME, USED, TOTAL, UTIL, TEMP, POWER, ECC, THROTTLE = range(8)
SENSORS = ("used_bytes", "total_bytes", "util_pct", "temp_c", "power_w", "ecc_errors")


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
        # The largest share of its memory that was ever in use.
        self.fullest = 0.0

    def add(self, readings: list[Gpu]) -> None:
        rows = []
        for gpu in readings:
            if (reasons := tuple(gpu.throttle or ())) not in self.throttles:
                self.throttles.append(reasons)
            if gpu.used_bytes and gpu.total_bytes:
                self.fullest = max(self.fullest, gpu.used_bytes / gpu.total_bytes)
            sensors = (gpu.used_bytes, gpu.total_bytes, gpu.util_pct, gpu.temp_c, gpu.power_w, gpu.ecc_errors)
            rows.append((gpu.time, *sensors, self.throttles.index(reasons)))
        self.append(np.array(rows, dtype=np.float64).T)

    def thin(self, rows: int) -> bool:
        """Halve all but the newest rows until about this many are left.

        Of two neighbours, the one with the rarer throttling stays, or else the fuller.
        """
        before = len(self)
        while len(self) >= 2 * rows:
            old = (len(self) - rows // 2) // 2 * 2
            codes = self.data[THROTTLE, :old].astype(np.intp)
            rarity, used = -np.bincount(codes)[codes], self.data[USED, :old]
            second = np.where(rarity[1::2] == rarity[::2], used[1::2] > used[::2], rarity[1::2] > rarity[::2])
            self.keep(self.data[:, np.append(np.arange(0, old, 2) + second, np.arange(old, len(self)))])
        return len(self) < before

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


def match_gpus(tracks: list[GpuTrack], lives: list[Life]) -> dict[int, GpuTrack]:
    """Each rank's GPU in its last attempt: by UUID, or else the only one that its own log reads."""
    by_uuid = {_bare_uuid(track.uuid): track for track in sorted(tracks, key=_is_own) if track.uuid}
    own: defaultdict[tuple[int | None, str | None], list[GpuTrack]] = defaultdict(list)
    for track in tracks:
        own[track.rank, track.host].append(track)
    matched = {}
    for life in sorted(lives, key=lambda life: life.attempt):
        logged = own[life.rank, life.host]
        if life.info.gpu_uuid and (same := by_uuid.get(_bare_uuid(life.info.gpu_uuid))):
            matched[life.rank] = same
        elif len(logged) == 1 and not (life.info.gpu_uuid and logged[0].uuid):
            matched[life.rank] = logged[0]
    return matched


def _is_own(track: GpuTrack) -> bool:
    return track.rank is not None


def _bare_uuid(uuid: str) -> str:
    """torch leaves out the `GPU-` that NVML puts in front."""
    return uuid.removeprefix("GPU-").removeprefix("MIG-")
