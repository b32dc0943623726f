"""Every reading of a run, one after another."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from dmon.model.run import Run
from dmon.reading.gpu_track import SENSORS, GpuTrack
from dmon.reading.source import Source
from dmon.reading.table import Table

# Rows become Python objects this many at a time.
ROWS_AT_ONCE = 10_000


class Reading(NamedTuple):
    attempt: int | None
    rank: int | None
    step: int | None
    # As the writer's clock had it.
    time: float | None
    metric: str
    value: float


def readings(run: Run) -> Iterator[Reading]:
    """Those that a later attempt replaced are here too, under their own attempt."""
    rank_of = {run.gpu_of(rank): rank for rank in run.hosts if run.gpu_of(rank)}
    for source in run.sources:
        held = source.history.gpus
        if run.reduced and source.spec.role == "log":
            # Its old rows have been freed, so it is read again, alone.
            source = Source(source.spec, run.options, "once")
            while not source.caught_up:
                source.poll(time.time(), 0)
        if source.spec.role == "log" or source.history in run.histories_with_readings:
            for table in source.history.tables.values():
                yield from _of_table(table, run.facts.step_unit != "reading")
        for key, track in source.history.gpus.items() if source.spec.role == "log" else ():
            yield from _of_gpu(track, rank_of.get(held.get(key), track.rank))
    for table in run.printed:
        yield from _of_table(table, True)


def _of_table(table: Table, has_steps: bool) -> Iterator[Reading]:
    for first in range(0, len(table), ROWS_AT_ONCE):
        for step, when, _, *values in table.data[:, first : first + ROWS_AT_ONCE].T.tolist():
            place = (
                table.attempt,
                table.rank,
                int(step) if has_steps else None,
                None if math.isnan(when) else when,
            )
            for name, value in zip(table.names, values, strict=True):
                yield Reading(*place, name.removeprefix("\0"), value)


def _of_gpu(track: GpuTrack, rank: int | None) -> Iterator[Reading]:
    prefix = "gpu" if rank is not None else f"gpu/{track.host}/{track.index}"
    for when, *values in track.data.T.tolist():
        for name, value in zip(SENSORS, values, strict=False):
            if not math.isnan(value):
                yield Reading(None, rank, None, when, f"{prefix}/{name}", value)
