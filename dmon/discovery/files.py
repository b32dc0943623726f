"""The result of discovery: runs, and the files of each."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from dmon.discovery.naming import unrotated
from dmon.discovery.walk import FileEntry
from parsers.detect import TagContext

# "log" gives readings. "output" is a rank's captured output in a harness run, which only adds to what the
# harness logged. "evidence" gives no readings, and is only searched for the cause of a failure.
FileRole: TypeAlias = Literal["log", "output", "evidence"]
# What wrote a run's files. Of one job's sources, the first in this order gives its state.
SourceKind: TypeAlias = Literal["observer", "printed", "tensorboard", "table", "trainer_state"]
# Ends a joined run's name, which must differ from each part's so that `--run` can pick either.
JOINED_MARK = "+"


class OutOfTime(Exception):
    """Too few files have been looked into to join runs. Those that have are cached for the next try."""


@dataclass(frozen=True)
class RunFile:
    """One file of a run, and what its name and folder say about it."""

    path: Path
    role: FileRole = "log"
    # The rank that the file's name gives, to which its unmarked lines belong.
    rank: int | None = None
    # The attempt that the file begins with, where each attempt has files of its own.
    attempt: int = 0
    # The step from which the file voids the readings of earlier attempts, where it states one.
    purge_step: float | None = None
    tags: TagContext | None = None
    # Added to its steps and to their total, where a resumed job counts from 0 again.
    step_offset: int = 0
    total_offset: int = 0


@dataclass(frozen=True)
class RunFiles:
    """The files of a candidate run. Only reading them shows whether they hold any training."""

    # The run's folder or first file. It must stay the same while the run gains files.
    path: Path
    name: str
    # Where two files give a reading for the same step, the later one in this order wins.
    files: tuple[RunFile, ...]
    # The newest modification time among the files.
    modified: float
    job_id: str | None = None
    # What was guessed in joining the files, as sentences.
    notices: tuple[str, ...] = ()
    # The name that the script gave the run in one of its tools.
    label: str | None = None
    # Those of all its jobs, oldest first. `job_id` is the last job's.
    job_ids: tuple[str, ...] = ()
    kind: SourceKind = "printed"
    # Each of `files`, as it was listed.
    entries: tuple[FileEntry, ...] = field(default=(), compare=False, repr=False)
    # For a joined run, whose `files` are those of all its parts: the source that gives each job's state,
    # oldest first, and the sources that add readings to those.
    jobs: "tuple[RunFiles, ...]" = ()
    companions: "tuple[RunFiles, ...]" = ()
    # For such a part: why it was joined.
    evidence: tuple[str, ...] = ()
    # For a companion: its place in `jobs`, or None if it may span several.
    of_job: int | None = None
    # For a job: whether it prints no steps and takes a companion's, and the step of the checkpoint it loaded.
    renumbered: bool = False
    resumed_from: int | None = None

    @property
    def parts(self) -> "tuple[RunFiles, ...]":
        """Empty unless the run was joined."""
        return self.jobs + self.companions

    @property
    def current(self) -> "RunFiles":
        """The part that gives the run's state."""
        return self.jobs[-1] if self.jobs else self


@dataclass(frozen=True)
class FoundRuns:
    """The candidate runs under a path, the most recently modified first."""

    runs: tuple[RunFiles, ...]
    files_seen: int
    notices: tuple[str, ...] = ()
    # False for files that the user has named.
    is_folder: bool = False

    def successor_of(self, earlier: RunFiles) -> RunFiles | None:
        """The run that has an earlier one's logs now, though they were rotated or joined to others'."""
        if same := next((run for run in self.runs if run.path == earlier.path), None):
            return same
        logs = _logs_of(earlier)
        return next((run for run in self.runs if not logs.isdisjoint(_logs_of(run))), None)


def _logs_of(run: RunFiles) -> set[Path]:
    return {unrotated(file.path) for file in run.files if file.role == "log"}
