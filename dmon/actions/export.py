"""`dmon export`: every reading of a run, one row each."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dmon.model import pooling
from dmon.model.reading.gpu_track import SENSORS, GpuTrack
from dmon.model.reading.log_file import LogFile
from dmon.model.reading.table import Table
from dmon.model.run import Run

# Rows become Python objects this many at a time.
ROWS_AT_ONCE = 10_000


class ExportRow(NamedTuple):
    """One value of one metric. A GPU's reading has no attempt and no step."""

    attempt: int | None
    rank: int | None
    step: int | None
    # As the writer's clock had it.
    time: float | None
    metric: str
    value: float


def readings(run: Run) -> Iterator[ExportRow]:
    """Those that a later attempt replaced are here too, under their own attempt."""
    if not run.files.jobs:
        yield from _of_job(run)
        return
    for job in [*run.earlier_jobs, run]:
        own = {
            each.own_number: (number, each)
            for number, each in enumerate(run.attempts)
            if run.job_of(each) is job
        }
        for row in _of_job(job):
            if row.attempt is None:
                yield row
            elif row.metric not in own[row.attempt][1].merged_tables:
                yield row._replace(attempt=own[row.attempt][0])
    for number, attempt in enumerate(run.attempts):
        for name, by_rank in attempt.merged_tables.items():
            for rank, tables in by_rank.items() if isinstance(name, str) else ():
                for step, when, value in np.array(pooling.of_rank(tables, name)).T.tolist():
                    yield ExportRow(
                        number, rank, int(step), None if math.isnan(when) else when, str(name), value
                    )


def _of_job(run: Run) -> Iterator[ExportRow]:
    rank_of = {run.gpu_of[rank]: rank for rank in run.hosts if rank in run.gpu_of}
    for log in run.logs:
        held = log.parsed.gpus
        is_corrected = log.parsed.clock is not None and log.parsed.clock.has_corrected
        if (run.dropped or is_corrected) and log.spec.role == "log":
            # Its old rows have been freed or their times changed, so it is read again, alone.
            log = LogFile(log.spec, run.options, "once")
            log.parsed.clock = None
            while not log.caught_up:
                log.poll(time.time(), 0)
        if log.spec.role == "log" or log.parsed in run.logs_with_readings:
            for table in log.parsed.tables.values():
                yield from _of_table(table, run.facts.step_unit != "reading")
        for key, track in log.parsed.gpus.items() if log.spec.role == "log" else ():
            yield from _of_gpu(track, rank_of.get(held.get(key, track), track.rank))
    for table in run.printed:
        yield from _of_table(table, True)


def _of_table(table: Table, has_steps: bool) -> Iterator[ExportRow]:
    for first in range(0, len(table), ROWS_AT_ONCE):
        for step, when, _, *values in table.data[:, first : first + ROWS_AT_ONCE].T.tolist():
            step, when = int(step) if has_steps else None, None if math.isnan(when) else when
            for name, value in zip(table.names, values, strict=True):
                yield ExportRow(table.attempt, table.rank, step, when, name, value)


def _of_gpu(track: GpuTrack, rank: int | None) -> Iterator[ExportRow]:
    prefix = "gpu" if rank is not None else f"gpu/{track.gpu.host}/{track.gpu.index}"
    # The partitions of a GPU share its index.
    prefix += f"/{track.gpu.uuid}" if rank is None and track.gpu.partition else ""
    for when, *values in track.data.T.tolist():
        for name, value in zip(SENSORS, values, strict=False):
            if not math.isnan(value):
                yield ExportRow(None, rank, None, when, f"{prefix}/{name}", value)
