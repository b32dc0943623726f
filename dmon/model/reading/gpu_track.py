"""One GPU's readings over time."""

import math
from bisect import bisect_right
from collections import defaultdict
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from dmon.model.reading.columns import Columns
from dmon.model.reading.rank_process import RankProcess
from parsers.events import Gpu

# The measurements of a `gpu` record. A track's columns are the time, these, and the throttle reasons.
SENSORS = tuple(name for name, kind in Gpu.__annotations__.items() if kind == float | None)
GPU_TIME, THROTTLE = 0, len(SENSORS) + 1
USED, TOTAL = (SENSORS.index(name) + 1 for name in ("used_bytes", "total_bytes"))
_numbers_of = attrgetter("time", *SENSORS)


class GpuTrack(Columns):
    """The `gpu` records of one GPU, as columns."""

    def __init__(self, first: Gpu, host: str | None, rank: int | None) -> None:
        super().__init__(THROTTLE + 1)
        # The fields that identify the GPU.
        self.gpu = replace(first, host=host)
        # The rank whose log holds these readings, if any.
        self.rank = rank
        # The THROTTLE column indexes this list.
        self.throttles: list[tuple[str, ...]] = [()]
        self.clock_offset = 0.0
        # The largest share of its memory that was ever in use.
        self.fullest = 0.0
        # The reading that was last asked for. Most snapshots ask for the same one again.
        self._reading: Gpu | None = None

    def add(self, readings: list[Gpu]) -> None:
        rows, self._reading = [], None
        for gpu in readings:
            if (reasons := tuple(gpu.throttle or ())) not in self.throttles:
                self.throttles.append(reasons)
            if gpu.used_bytes and gpu.total_bytes:
                self.fullest = max(self.fullest, gpu.used_bytes / gpu.total_bytes)
            rows.append((*_numbers_of(gpu), self.throttles.index(reasons)))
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

    def reading_at(self, time: float) -> Gpu | None:
        """The last reading by this time."""
        if not (count := self.rows_until(time)):
            return None
        when, *values, throttle = self.data[:, count - 1].tolist()
        if self._reading and self._reading.time == when:
            return self._reading
        sensors = {name: v if math.isfinite(v) else None for name, v in zip(SENSORS, values, strict=True)}
        self._reading = replace(self.gpu, time=when, throttle=list(self.throttles[int(throttle)]), **sensors)
        return self._reading


def match_gpus(tracks: list[GpuTrack], procs: list[RankProcess]) -> dict[int, GpuTrack]:
    """Each rank's GPU in its last attempt: by UUID, or else the only one that its own log reads."""
    ranks_own_last = sorted(tracks, key=lambda track: track.rank is not None)
    by_uuid = {_bare_uuid(track.gpu.uuid): track for track in ranks_own_last if track.gpu.uuid}
    own: defaultdict[tuple[int | None, str | None], list[GpuTrack]] = defaultdict(list)
    for track in tracks:
        own[track.rank, track.gpu.host].append(track)
    matched = {}
    for proc in sorted(procs, key=lambda proc: proc.attempt):
        logged = own[proc.rank, proc.host]
        if proc.info.gpu_uuid and (same := by_uuid.get(_bare_uuid(proc.info.gpu_uuid))):
            matched[proc.rank] = same
        elif len(logged) == 1 and not (proc.info.gpu_uuid and logged[0].gpu.uuid):
            matched[proc.rank] = logged[0]
    return matched


def _bare_uuid(uuid: str) -> str:
    """torch leaves out the `GPU-` that NVML puts in front."""
    return uuid.removeprefix("GPU-").removeprefix("MIG-")
