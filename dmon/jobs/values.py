"""What is known of one row of the list, before and after its log is read."""

from dataclasses import dataclass
from pathlib import Path

from dmon.catalog import Query, RunFiles
from dmon.model.run import Run
from dmon.slurm.jobs import SlurmJob
from dmon.snapshot import Snapshot


@dataclass(frozen=True)
class Listed:
    """A job, a run that Slurm says nothing of, or both."""

    # It stays the same for as long as the row is listed.
    key: str
    job_id: str | None
    job: SlurmJob | None


@dataclass(frozen=True)
class JobLogs:
    """Where a job has logged."""

    # What opens it on the screen, and says how its files are read.
    query: Query
    # The most recently written first. A job may train several times.
    runs: tuple[RunFiles, ...] = ()
    # What it printed: standard output, and then standard error.
    outputs: tuple[Path, ...] = ()
    # Why there is no log, as a sentence.
    missing: str | None = None
    # The later job that went on with its training.
    continued_by: str | None = None


@dataclass(frozen=True)
class JobReading:
    """A row with all that its log says. It holds the whole run, so only a summary of it is kept."""

    listed: Listed
    logs: JobLogs
    is_read: bool = False
    # None where the log holds neither training nor an error.
    run: Run | None = None
    snapshot: Snapshot | None = None
    # The last line of such a job or of one that failed without a known cause, or why its log cannot be read.
    last_line: str | None = None
