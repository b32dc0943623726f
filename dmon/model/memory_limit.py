"""Keeps the readings of one or several runs under one memory ceiling. docs/performance.md has the rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dmon.model.attempt import Attempt
from dmon.model.reading.beat_thinning import thin_beats
from dmon.model.reading.gpu_track import GpuTrack
from dmon.model.reading.rank_process import RankProcess
from dmon.model.step_thinning import thin_steps

MEMORY_CEILING_BYTES = 768 << 20
# Steps may take the first share of it. Heartbeats, GPU readings and other records may each take the second.
# The third that is left is for the arrays' room to grow, and for the work of reading and of reducing.
STEPS_SHARE, RECORDS_SHARE = 5 / 12, 1 / 12
# What is left of a share after a reduction, so that the next one is far off.
KEPT_SHARE = 1 / 4
# What a rank then keeps at least: enough for its row of the table and its recent curve.
MIN_KEPT_ROWS = 200
# Pooled columns take as much as this many ranks' own, so a smaller job would gain nothing.
MIN_RANKS = 8
# Ranks are pooled about this many rows at a time, which bounds the memory that pooling itself takes.
ROWS_POOLED_AT_ONCE = 50_000


@dataclass(frozen=True, eq=False)
class Held:
    """What one source of a run holds in memory."""

    attempts: list[Attempt]
    gpus: list[GpuTrack]
    # The kinds of detail that it has lost, as keys of `DROPPED`. A reduction adds to them.
    dropped: set[str]
    # The step of an attempt up to which all its files have been read.
    read_until: Callable[[int], float]

    @property
    def procs(self) -> list[RankProcess]:
        return [proc for attempt in self.attempts for proc in attempt.procs.values()]


DROPPED = {
    "ranks": "old steps keep only the ranks' minimum, mean and maximum",
    "steps": "of the old steps only those that stand out are kept",
    "beats": "old heartbeats and stacks are kept only where a rank stood still",
    "gpus": "old GPU readings are thinned",
    "records": "old profiles are merged, and repeated records left out",
}


def keep_under(
    ceiling: int, sources: Sequence[Held], before_dropping_steps: Callable[[], None] | None = None
) -> list[Held]:
    """Returns the sources that have lost detail.

    Steps are dropped only if there is a function to call first. A report needs them all, and gives none.
    """
    room, steps_room = ceiling * RECORDS_SHARE, ceiling * STEPS_SHARE
    reduced: list[Held] = []

    def reduce(kind: str, sizes: list[int], room: float, shrink: Callable[[Held, float], bool]) -> None:
        """Each source keeps an equal part of the room, and leaves what it does not need to the others."""
        left = room * KEPT_SHARE
        for done, (size, source) in enumerate(
            sorted(zip(sizes, sources, strict=True), key=lambda pair: pair[0])
        ):
            part = min(left / (len(sources) - done), size)
            left -= part
            if part < size and shrink(source, part / size):
                source.dropped.add(kind)
                reduced.append(source)

    ranks = list(map(_rank_bytes, sources))
    curves = list(map(_curve_bytes, sources)) if before_dropping_steps else []
    if sum(ranks) + sum(curves) > steps_room:
        if before_dropping_steps:
            before_dropping_steps()
        if sum(ranks) > steps_room / 2:
            reduce("ranks", ranks, steps_room, _pool_ranks)
        if sum(curves) > steps_room / 2:
            reduce("steps", curves, steps_room, _thin_steps)
    for kind, size_of, shrink in (
        ("beats", lambda source: sum([proc.beat_bytes for proc in source.procs]), _thin_beats),
        ("gpus", lambda source: sum([track.data.nbytes for track in source.gpus]), _thin_gpus),
        ("records", lambda source: sum([proc.record_bytes for proc in source.procs]), _thin_records),
    ):
        if sum(sizes := list(map(size_of, sources))) > room:
            reduce(kind, sizes, room, shrink)
    return reduced


def _large(source: Held) -> list[Attempt]:
    return [attempt for attempt in source.attempts if len(attempt.tables) > MIN_RANKS]


def _table_bytes(attempt: Attempt) -> int:
    return sum([table.data.nbytes for own in attempt.tables.values() for table in own])


def _rank_bytes(source: Held) -> int:
    return sum(map(_table_bytes, _large(source)))


def _curve_bytes(source: Held) -> int:
    small = (attempt for attempt in source.attempts if len(attempt.tables) <= MIN_RANKS)
    return sum(map(_table_bytes, small)) + sum(attempt.curve_bytes for attempt in source.attempts)


def _pool_ranks(source: Held, share: float) -> bool:
    rows = [len(table) for attempt in _large(source) for own in attempt.tables.values() for table in own]
    keep = max(int(share * sum(rows) / len(rows)), MIN_KEPT_ROWS)
    if max(rows) < 2 * keep:
        return False
    for attempt in _large(source):
        ranks, at_once = list(attempt.tables), max(ROWS_POOLED_AT_ONCE // max(rows), 1)
        for first in range(0, len(ranks), at_once):
            attempt.pool_old_rows(ranks[first : first + at_once], keep)
    return True


def _thin_steps(source: Held, share: float) -> bool:
    return (
        sum(thin_steps(attempt, share, source.read_until(attempt.number)) for attempt in source.attempts) > 0
    )


def _thin_beats(source: Held, share: float) -> bool:
    """The first and the last rank keep each heartbeat's numbers, which place their printed lines in time."""
    return sum(thin_beats(proc, proc.rank in (0, proc.start.world_size - 1)) for proc in source.procs) > 0


def _thin_gpus(source: Held, share: float) -> bool:
    keep = max(int(share * sum(map(len, source.gpus)) / len(source.gpus)), MIN_KEPT_ROWS // 2)
    return sum(track.thin(keep) for track in source.gpus) > 0


def _thin_records(source: Held, share: float) -> bool:
    thinned = 0
    for attempt in (attempt for attempt in source.attempts if attempt.procs):
        first = attempt.procs[min(attempt.procs)]
        saves = {(each.step, each.weights, each.finite) for each in first.checkpoints}
        for proc in attempt.procs.values():
            thinned += proc.thin_records(share, set() if proc is first else saves)
    return thinned > 0
