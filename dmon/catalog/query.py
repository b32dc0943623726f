"""The options by which a command line names its runs."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dmon.catalog.progress import Progress
from dmon.discovery.files import RunFiles
from dmon.model.headline import MetricChoice
from dmon.slurm.jobs import SlurmJob
from dmon.slurm.log_paths import LAST_WRITE_S, Folders, last_writers, log_paths, readable
from dmon.slurm.watch import JobWatch
from parsers.detect import ReadOptions

DEFAULT_PATH = "logs"


@dataclass(frozen=True)
class Query:
    """The paths and options that pick runs and say how to read them."""

    paths: tuple[Path, ...]
    run: str | None = None
    job: str | None = None
    hang_after: float | None = None
    options: ReadOptions = field(default_factory=ReadOptions)
    metric: MetricChoice | None = None
    # False keeps each job, and each of its sources, a run of its own.
    joins: bool = True
    # A folder in which to look for the whole experiment that the picked run is a part of.
    experiment_in: Path | None = None
    slurm: JobWatch = field(default_factory=JobWatch, compare=False)
    # Set once standard input, where that is a path, has nothing more to give.
    input_ended: threading.Event = field(default_factory=threading.Event, compare=False)
    progress: Progress = field(default_factory=Progress, compare=False)

    @property
    def slurm_job(self) -> SlurmJob | None:
        """What Slurm last said of `job`, where no path was given."""
        return None if self.paths else self.slurm.job(self.job) or self.slurm.last(self.job)

    @property
    def tasks(self) -> list[SlurmJob]:
        """Those that Slurm knows, where `job` is an array."""
        return self.slurm.tasks(self.job)

    @property
    def jobs(self) -> list[SlurmJob]:
        """The job, or its tasks, also where paths were given."""
        job = self.slurm.job(self.job) or self.slurm.last(self.job)
        return self.tasks or ([job] if job else [])

    @property
    def outputs(self) -> dict[Path, SlurmJob]:
        """Each of their output files, with the job that wrote to it last."""
        return last_writers(self.jobs)

    @property
    def where(self) -> str:
        return ", ".join(map(str, self.paths)) or f"job {self.job}"

    @property
    def all_paths(self) -> tuple[Path, ...]:
        if self.paths:
            return self.paths
        jobs = self.jobs
        paths = log_paths(jobs)
        if jobs and not self.tasks and (paths or jobs[0].source != "sacct"):
            return paths
        # Slurm forgets a job, or an array's earlier tasks, minutes after their end.
        job_id, folders = self.job or "", Folders()
        places = [job.work_dir or Path() for job in jobs] or [Path()]
        places += [path.parent for job in jobs for path in job.outputs]
        named = [path for place in dict.fromkeys(places) for path in folders.named_after(job_id, place)]
        return readable([*paths, *named, *([] if jobs else [Path(DEFAULT_PATH)])])

    def for_task(self, task: str, has_run: bool) -> "Query":
        """For one task of this array. Slurm tells where it logs, unless its run is known to be elsewhere."""
        is_elsewhere = has_run and (bool(self.paths) or self.slurm.last(task) is None)
        return replace(self, job=task, paths=self.all_paths if is_elsewhere else (), joins=False)

    def tasks_for(self, runs: Sequence[RunFiles]) -> list[SlurmJob]:
        """The tasks, unless the paths hold the logs of another array that had this id."""
        tasks = self.tasks
        is_same = not (self.paths and runs) or any(
            _may_be_of(job, run, is_named=True) for job in tasks for run in runs
        )
        return tasks if is_same else []

    def job_behind(self, run: RunFiles, job_id: str | None, last_write: float) -> SlurmJob | None:
        """Slurm's word on a run's job, unless that is another with the same id, as on another cluster."""
        job = self.slurm.job(job_id) or (self.slurm.last(job_id) if self.job and not self.paths else None)
        if job is None or (self.paths and not _may_be_of(job, run, is_named=bool(self.job))):
            return None
        return job.checked_against(last_write)


def _may_be_of(job: SlurmJob, run: RunFiles, is_named: bool) -> bool:
    """A log that was written after the job's end is that job's only if `--job` and its folder say so."""
    if job.checked_against(run.modified) is None:
        return False
    if job.ended is None or run.modified <= job.ended + LAST_WRITE_S:
        return True
    return is_named and job.work_dir is not None and run.path.resolve().is_relative_to(job.work_dir.resolve())
