"""Which of a run's files hold its output, and how much of each had been written at a moment."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from dmon.discovery.files import RunFile, RunFiles
from dmon.model.reading.rank_process import OUT_BYTES
from dmon.model.run import Run
from dmon.model.timeline import LATEST, Moment
from parsers.events import LINE

_NOT_PRINTED = re.compile(r"tfevents|^(?:rank\d+|node-.*|gpus-.*)\.jsonl")


@dataclass(frozen=True)
class OutputFile:
    """A file of printed output, and how much of it to show."""

    path: Path
    # None for a file that several ranks may share.
    rank: int | None
    # In a replay, where the file ended then: at a byte, or after a line.
    until_byte: int | None = None
    until_line: int | None = None
    # Whether it is of an earlier job of a joined run.
    is_earlier: bool = False


def output_files(run: RunFiles) -> tuple[OutputFile, ...]:
    """Those of its current job."""
    return tuple(OutputFile(file.path, file.rank) for file in _printed(run, max(len(run.jobs) - 1, 0)))


def output_files_at(run: Run, moment: Moment) -> tuple[OutputFile, ...]:
    """Those of the job of that moment, and then those of the jobs before it."""
    jobs, attempts = (
        [*run.earlier_jobs, run],
        [each for each in run.attempts if each.number <= moment.attempt],
    )
    job = run.job_of(attempts[-1]) if attempts else run
    lines = None if moment == LATEST else _lines_read_by(run, moment)
    earlier = (file for number in reversed(range(jobs.index(job))) for file in _printed(run.files, number))
    return (
        *(_as_at(file, job, moment, lines) for file in _printed(run.files, jobs.index(job))),
        *(OutputFile(file.path, file.rank, is_earlier=True) for file in earlier),
    )


def _as_at(file: RunFile, job: Run, moment: Moment, lines: dict[str, int] | None) -> OutputFile:
    if lines is not None and file.role == "output":
        return OutputFile(file.path, file.rank, until_byte=_bytes_written_by(job, file.rank or 0, moment))
    if lines is None or (job.files.kind == "observer" and job.files.jobs):
        return OutputFile(file.path, file.rank)
    return OutputFile(file.path, file.rank, until_line=lines.get(str(file.path), 0))


def _printed(run: RunFiles, job: int) -> list[RunFile]:
    """Slurm's copy of rank 0's lines is left out where the harness has kept each rank's own."""
    copies = (part for part in run.companions if part.kind == "printed" and part.of_job == job)
    files = [file for part in (run.jobs[job] if run.jobs else run, *copies) for file in part.files]
    own = [file for file in files if file.role == "output"]
    return own or list(
        {file.path: file for file in files if not _NOT_PRINTED.search(file.path.name)}.values()
    )


def _bytes_written_by(run: Run, rank: int, moment: Moment) -> int:
    for attempt in reversed(run.own_attempts):
        if proc := attempt.procs.get(rank):
            for count in reversed(proc.beats_until(moment.time)[OUT_BYTES, -2:].tolist()):
                if math.isfinite(count):
                    return int(count)
    return 0


def _lines_read_by(run: Run, moment: Moment) -> dict[str, int]:
    """For each text log, the line of its last reading by then."""
    lines: dict[str, int] = {}
    for attempt in (attempt for attempt in run.attempts if attempt.number <= moment.attempt):
        for table in (table for tables in attempt.tables.values() for table in tables):
            rows = table.rows_until(moment.step_in(attempt), moment.time)
            if rows and math.isfinite(line := table.data[LINE, rows - 1]):
                lines[table.path] = max(int(line), lines.get(table.path, 0))
    return lines
