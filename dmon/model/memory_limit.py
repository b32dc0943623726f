"""Bounds the memory of what grows with both ranks and time. docs/performance.md has the limits."""

from dmon.model.attempt import Attempt
from dmon.model.reading.gpu_track import GpuTrack

# The memory that per-rank readings may take before old ones keep only their minimum, mean and maximum.
MEMORY_CEILING_BYTES = 512 << 20
# Heartbeats and GPU readings may each take this share of that, on top.
BEATS_AND_GPUS_SHARE = 1 / 8
# What is left after a reduction, so that the next one is far off.
KEPT_SHARE = 1 / 4
# What a rank then keeps at least: enough for its row of the table and its recent curve.
MIN_KEPT_ROWS = 200
# Pooled columns take as much as this many ranks' own, so a smaller job would gain nothing.
MIN_RANKS = 8
# Ranks are pooled a few at a time, which bounds the memory that pooling itself takes.
RANKS_REDUCED_AT_ONCE = 32


def keep_under(ceiling: int, attempts: list[Attempt], gpus: list[GpuTrack]) -> bool:
    """Returns whether any readings were dropped."""
    large = [attempt for attempt in attempts if len(attempt.tables) > MIN_RANKS]
    room = ceiling * BEATS_AND_GPUS_SHARE
    return bool(large) and (_pool_steps(large, ceiling) | _thin_beats(large, room) | _thin_gpus(gpus, room))


def _pool_steps(attempts: list[Attempt], ceiling: int) -> bool:
    tables = [table for attempt in attempts for own in attempt.tables.values() for table in own]
    if (size := sum([table.data.nbytes for table in tables])) <= ceiling:
        return False
    keep = max(int(KEPT_SHARE * ceiling / size * sum(map(len, tables)) / len(tables)), MIN_KEPT_ROWS)
    if max(map(len, tables)) < 2 * keep:
        return False
    for attempt in attempts:
        ranks = list(attempt.tables)
        for first in range(0, len(ranks), RANKS_REDUCED_AT_ONCE):
            attempt.reduce(ranks[first : first + RANKS_REDUCED_AT_ONCE], keep)
    return True


def _thin_beats(attempts: list[Attempt], room: float) -> bool:
    """Not the first and the last rank's, whose heartbeats place their printed lines in time."""
    procs = [proc for attempt in attempts for _, proc in sorted(attempt.procs.items())[1:-1]]
    if sum([proc.beats.data.nbytes for proc in procs]) <= room:
        return False
    return any([proc.thin_beats(MIN_KEPT_ROWS) for proc in procs])  # noqa: C419


def _thin_gpus(tracks: list[GpuTrack], room: float) -> bool:
    if (size := sum([track.data.nbytes for track in tracks])) <= room:
        return False
    keep = max(int(KEPT_SHARE * room / size * sum(map(len, tracks)) / len(tracks)), MIN_KEPT_ROWS)
    return any([track.thin(keep) for track in tracks])  # noqa: C419
