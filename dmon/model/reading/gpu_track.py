"""One GPU's readings over time."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from dmon.model.reading.columns import Columns
from dmon.model.reading.rank_process import RankProcess
from dmon.probes.reading import bare_uuid
from dmon.words import short_host
from parsers.events import Gpu

# The measurements of a `gpu` record. A track's columns are the time, these, and the throttle reasons.
SENSORS = tuple(name for name, kind in Gpu.__annotations__.items() if kind == float | None)
GPU_TIME, THROTTLE = 0, len(SENSORS) + 1
USED, TOTAL = (SENSORS.index(name) + 1 for name in ("used_bytes", "total_bytes"))
_numbers_of = attrgetter("time", *SENSORS)
# A GPU's readings have stopped once this much time has passed, and this many of its last interval.
STOPPED_S, STOPPED_INTERVALS = 30.0, 6


class GpuTrack(Columns):
    """The `gpu` records of one GPU, as columns."""

    def __init__(self, first: Gpu, host: str | None, rank: int | None) -> None:
        super().__init__(THROTTLE + 1)
        # The fields that identify the GPU.
        self.gpu = replace(first, host=host)
        # Its host and UUID, in the spelling that all logs share. Empty if they are unknown.
        self.host, self.uuid = short_host(host or ""), bare_uuid(first.uuid or "")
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

    def current_reading(self, time: float, now: float) -> Gpu | None:
        """The same, without the sensors that change quickly if the readings have stopped by `now`.

        They do when their process is stopped or the driver hangs, and the GPU may be idle since.
        """
        gpu = self.reading_at(time)
        if gpu is None or (age := now - self.clock_offset - gpu.time) < STOPPED_S or len(self) < 2:
            return gpu
        before, last = self.data[GPU_TIME, -2:].tolist()
        if gpu.time == last and age > STOPPED_INTERVALS * (last - before):
            return replace(gpu, util_pct=None, temp_c=None, power_w=None)
        return gpu


def match_gpus(tracks: list[GpuTrack], procs: list[RankProcess]) -> dict[RankProcess, GpuTrack]:
    """The GPU of each rank in each attempt: by UUID, or else the only one that its own log reads.

    Its own log's readings go before those of `dmon record` or of another rank. Among those, its own host's go
    first, since virtual machines may repeat a UUID.
    """
    by_uuid: defaultdict[str, list[GpuTrack]] = defaultdict(list)
    own: defaultdict[tuple[int | None, str], list[GpuTrack]] = defaultdict(list)
    for track in tracks:
        own[track.rank, track.host].append(track)
        if track.uuid:
            by_uuid[track.uuid].append(track)
    matched = {}
    for proc in procs:
        uuid, host = bare_uuid(proc.info.gpu_uuid or ""), short_host(proc.host)
        logged, anywhere = own[proc.rank, host], by_uuid.get(uuid, [])
        found = [track for track in logged if track.uuid == uuid and uuid]
        if not found and len(logged) == 1 and not (uuid and logged[0].uuid):
            found = logged
        # A container may have a host name of its own, so a UUID that only one host has is enough.
        found = found or [track for track in anywhere if track.host == host]
        if found := found or (anywhere if len({track.host for track in anywhere}) == 1 else []):
            matched[proc] = found[-1]
    return matched


def unmatched(tracks: list[GpuTrack], used: Iterable[GpuTrack]) -> list[GpuTrack]:
    """The GPUs that only `dmon record` reads. One that a rank reads as well is left out."""
    if not (recorded := [track for track in tracks if track.rank is None]):
        return []
    taken = {(track.host, track.uuid or track.gpu.index) for track in used}
    return [track for track in recorded if (track.host, track.uuid or track.gpu.index) not in taken]
