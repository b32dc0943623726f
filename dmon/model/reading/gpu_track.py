"""One GPU's readings over time."""

import math
from bisect import bisect_right
from collections import defaultdict

import numpy as np

from dmon.model.reading.columns import Columns
from dmon.model.reading.rank_process import RankProcess
from parsers.events import Gpu

GPU_TIME, USED, TOTAL, UTIL, TEMP, POWER, ECC, THROTTLE = range(8)
SENSORS = ("used_bytes", "total_bytes", "util_pct", "temp_c", "power_w", "ecc_errors")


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

    def view(self, time: float) -> Gpu | None:
        """The last reading by this time."""
        if not (count := self.rows_until(time)):
            return None
        when, *values, throttle = self.data[:, count - 1].tolist()
        sensors = {name: value for name, value in zip(SENSORS, values, strict=True) if math.isfinite(value)}
        reasons = list(self.throttles[int(throttle)])
        return Gpu(
            time=when,
            host=self.host,
            index=self.index,
            uuid=self.uuid,
            name=self.name,
            throttle=reasons,
            **sensors,
        )


def match_gpus(tracks: list[GpuTrack], procs: list[RankProcess]) -> dict[int, GpuTrack]:
    """Each rank's GPU in its last attempt: by UUID, or else the only one that its own log reads."""
    by_uuid = {_bare_uuid(track.uuid): track for track in sorted(tracks, key=_is_own) if track.uuid}
    own: defaultdict[tuple[int | None, str | None], list[GpuTrack]] = defaultdict(list)
    for track in tracks:
        own[track.rank, track.host].append(track)
    matched = {}
    for proc in sorted(procs, key=lambda proc: proc.attempt):
        logged = own[proc.rank, proc.host]
        if proc.info.gpu_uuid and (same := by_uuid.get(_bare_uuid(proc.info.gpu_uuid))):
            matched[proc.rank] = same
        elif len(logged) == 1 and not (proc.info.gpu_uuid and logged[0].uuid):
            matched[proc.rank] = logged[0]
    return matched


def _is_own(track: GpuTrack) -> bool:
    return track.rank is not None


def _bare_uuid(uuid: str) -> str:
    """torch leaves out the `GPU-` that NVML puts in front."""
    return uuid.removeprefix("GPU-").removeprefix("MIG-")
