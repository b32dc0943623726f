"""The `profile` records of one rank's process. Old ones are joined, so that their number stays bounded."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, groupby
from operator import attrgetter

from msgspec.structs import replace

from parsers.events import ProfiledLine, ProfiledSource, ProfileRecord, Recompile

# A job keeps this many records, but each rank the second number, or the third at the memory ceiling.
JOB_RECORDS, RANK_RECORDS, MIN_RECORDS = 8192, 32, 4
# About what a record takes in memory.
PROFILE_BYTES = 2500
# A joined record lists this many lines, and sums the others by phase.
JOINED_LINES = 24

_step = attrgetter("step")


class ProfileTrack:
    """`records` is in the order of the steps, and leaves out the first step's."""

    def __init__(self) -> None:
        self.first: ProfileRecord | None = None
        self.records: list[ProfileRecord] = []
        self.sources: dict[int, ProfiledSource] = {}
        # Each with the step by which it had happened.
        self.recompiled: list[tuple[int, Recompile]] = []

    def add(self, record: ProfileRecord, world_size: int) -> None:
        for source in record.sources:
            self.sources[source.number] = source
        self.recompiled += [(record.step, each) for each in record.recompiled]
        record.sources = record.recompiled = ()
        if record.first:
            self.first = record
        elif not self.records or record.step > self.records[-1].step:
            self.records.append(record)
            if len(self.records) > (limit := max(JOB_RECORDS // world_size, RANK_RECORDS)):
                self._join_old(limit)

    def shrink(self, share: float) -> None:
        if len(self.records) > 1.5 * (limit := max(int(share * len(self.records)), MIN_RECORDS)):
            self._join_old(limit)

    def count_until(self, step: float) -> int:
        return bisect_right(self.records, step, key=_step)

    def covering(self, first: float, last: float, until: float) -> list[ProfileRecord]:
        """Those that hold any step from `first` to `last`, and had been written by the step `until`."""
        begin, end = (bisect_left(self.records, step, key=_step) for step in (first, last))
        records = self.records[begin : min(end + 1, self.count_until(until))]
        return records[:-1] if records and first_step(records[-1]) > last else records

    def _join_old(self, limit: int) -> None:
        """Keeps the newest quarter, and makes the others into half as many as the limit, of like lengths."""
        old = self.records[: -(limit // 4)]
        ends = list(accumulate(sum(record.host_s.values()) + 1e-6 for record in old))
        slots = (int(end / ends[-1] * (limit // 2)) for end in ends)
        groups = groupby(zip(slots, old, strict=True), key=lambda pair: pair[0])
        self.records[: len(old)] = [_joined([record for _, record in group]) for _, group in groups]


def first_step(record: ProfileRecord) -> int:
    return record.step - record.steps + 1


def step_seconds(record: ProfileRecord) -> dict[str, float]:
    """By phase. On a GPU the device's times count."""
    return record.gpu_s or record.host_s


def idle_share(records: Iterable[ProfileRecord]) -> float | None:
    known = [(r.gpu_idle, sum(step_seconds(r).values())) for r in records if r.gpu_idle is not None]
    whole = sum(seconds for _, seconds in known)
    return sum(share * seconds for share, seconds in known) / whole if whole else None


def summed(parts: Iterable[dict[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for part in parts:
        for name, seconds in part.items():
            total[name] = total.get(name, 0.0) + seconds
    return total


def summed_lines(lines: Iterable[ProfiledLine]) -> list[ProfiledLine]:
    """Largest first."""
    sums: defaultdict[tuple[int | None, str], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for line in lines:
        total = sums[line.source, line.phase]
        total[:] = total[0] + line.ms, total[1] + line.gpu_busy_ms, total[2] + line.gpu_wait_ms
    return sorted((ProfiledLine(*key, *total) for key, total in sums.items()), key=lambda line: -line.ms)


def _joined(records: list[ProfileRecord]) -> ProfileRecord:
    if len(records) == 1:
        return records[0]
    lines = summed_lines(line for record in records for line in record.lines)
    rest = summed_lines(replace(line, source=None) for line in lines[JOINED_LINES:])
    return replace(
        records[-1],
        steps=sum(record.steps for record in records),
        host_s=summed(record.host_s for record in records),
        gpu_s=summed(map(step_seconds, records)) if any(record.gpu_s for record in records) else None,
        gpu_idle=idle_share(records),
        graphs=any(record.graphs for record in records),
        samples=sum(record.samples for record in records),
        lines=(*lines[:JOINED_LINES], *rest),
    )
