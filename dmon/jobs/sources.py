"""What the list shows: this user's Slurm jobs, the tasks of one array, or the runs under a folder."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from dmon import catalog, words
from dmon.catalog import Query, RunFiles
from dmon.discovery.files import OutOfTime
from dmon.jobs.matching import LogMatcher, query_for, with_settings
from dmon.jobs.values import JobLogs, Listed
from dmon.slurm.commands import TIMEOUT_S
from dmon.slurm.jobs import SlurmJob
from dmon.slurm.watch import UserJobs

# On a Monday morning, a job that died on Friday evening is still listed.
RECENT_DAYS = 3.0
# Where the working folder's runs may stand in for jobs, they do so once Slurm has taken this long.
SLOW_SLURM_S = 2.0
# If joining a folder's runs takes longer, the screen lists them apart until it looks again.
FIRST_JOIN_S = 0.3


class Source(Protocol):
    """Gives the list its rows, and finds each one's logs."""

    query: Query

    @property
    def title(self) -> str: ...

    def version(self, wait: bool) -> object:
        """Asks Slurm if that is due. The value changes when there is an answer, or None until the first."""

    def rows(self) -> list[Listed]:
        """Looks again. Where Slurm has answered, this opens no file."""

    def logs_of(self, row: Listed) -> JobLogs: ...

    @property
    def notices(self) -> list[str]: ...


class FolderSource:
    """The runs under the working folder."""

    def __init__(self, query: Query) -> None:
        self.query, self.title = query, f"runs under {Path.cwd()}"
        self.notices: list[str] = []
        self.join_s = FIRST_JOIN_S
        self._runs: dict[str, RunFiles] = {}
        self._settings: dict[Path, Query] = {}

    def rows(self) -> list[Listed]:
        try:
            found = catalog.search(Path(), self.query, self.join_s)
        except OutOfTime:
            found, self.join_s = catalog.search(Path(), replace(self.query, joins=False)), math.inf
        self._runs = {str(run.path): run for run in found.runs}
        self.notices, self._settings = list(found.notices[:1]), {}
        return [Listed(key, run.job_id, None) for key, run in self._runs.items()]

    def logs_of(self, row: Listed) -> JobLogs:
        run = self._runs[row.key]
        query = query_for(run.current, with_settings(self.query, run.path, self._settings))
        return JobLogs(replace(query, experiment_in=Path() if run.parts else None), (run,))


class SlurmSource:
    """This user's jobs. With `or_folder`, the runs under the working folder stand in while there are none."""

    def __init__(self, query: Query, days: float = RECENT_DAYS, or_folder: bool = False) -> None:
        self.slurm = UserJobs(days)
        self.query = replace(query, slurm=self.slurm)
        self._folder = FolderSource(self.query) if or_folder else None
        self._jobs: list[SlurmJob] = []
        self._matcher: LogMatcher | None = None
        self._began = math.inf

    @property
    def shows_folder(self) -> bool:
        return self._folder is not None and not self._jobs

    @property
    def title(self) -> str:
        if self._folder and self.shows_folder:
            return self._folder.title
        days = words.counted(int(d), "day") if (d := self.slurm.days).is_integer() else f"{d:g} days"
        return f"jobs of the last {days}" if self._has_answered("sacct") else "jobs"

    @property
    def is_unanswered(self) -> bool:
        return not (self._has_answered("squeue") or self._has_answered("sacct"))

    @property
    def notices(self) -> list[str]:
        problems, notices = self.slurm.problems, []
        if "squeue" not in problems:
            notices.append("Waiting for squeue.")
        elif problems["squeue"]:
            notices.append(
                problems["squeue"] + " Jobs may be missing, or their states old." * bool(self._jobs)
            )
        elif self.shows_folder:
            notices.append("Slurm lists no job of yours.")
        if self._folder and self.shows_folder:
            return [*notices, *self._folder.notices]
        if problem := problems.get("sacct"):
            notices.append(f"Jobs that ended more than a few minutes ago may be missing: {problem}")
        return notices

    def version(self, wait: bool) -> object:
        self._began = min(self._began, time.monotonic())
        if wait and self._folder:
            self._folder.join_s = math.inf
        self.slurm.renew(wait_s=TIMEOUT_S + 1 if wait else 0.0)
        is_slow = self._folder is not None and time.monotonic() > self._began + SLOW_SLURM_S
        if self.slurm.known or len(self.slurm.problems) == 2 or is_slow:
            return self.slurm.answers, len(self.slurm.problems)
        return None

    def rows(self) -> list[Listed]:
        since = time.time() - self.slurm.days * 86_400
        # A heterogeneous job has one script and one log, which are those of its first part.
        self._jobs = [job for job in self.slurm.known.values() if (job.ended or math.inf) >= since]
        firsts = {job.id.partition("+")[0] for job in self._jobs if job.id.endswith("+0")}
        self._jobs = [job for job in self._jobs if not _is_later_part(job, firsts)]
        self._matcher = None
        if self._folder and self.shows_folder:
            return self._folder.rows()
        return [Listed(job.id, job.id, job) for job in self._jobs]

    def logs_of(self, row: Listed) -> JobLogs:
        if row.job is None and self._folder:
            return self._folder.logs_of(row)
        assert row.job
        self._matcher = self._matcher or LogMatcher(self._jobs, self.query)
        return self._matcher.logs_of(row.job)

    def _has_answered(self, command: str) -> bool:
        return self.slurm.problems.get(command, "") is None


class ArraySource:
    """The tasks of the array that `--job` names: those that Slurm knows, and those that have a log."""

    def __init__(self, query: Query) -> None:
        self.query, self.title = query, f"array {query.job}"
        self.notices: list[str] = []
        self._runs: dict[str, list[RunFiles]] = {}
        self._paths = query.paths
        self._matcher: LogMatcher | None = None

    def version(self, wait: bool) -> object:
        """The command has waited for Slurm already."""
        self.query.slurm.job(self.query.job)
        return self.query.slurm.answers

    def rows(self) -> list[Listed]:
        self._paths = self.query.all_paths
        found = catalog.find(self.query)
        self._runs, self._matcher = catalog.runs_by_task(self.query, found.runs), None
        jobs = {job.id: job for job in self.query.tasks_for(found.runs)}
        self.notices = (
            [] if jobs else ["Slurm does not answer for it, so a task without a log is not listed."]
        )
        return [Listed(task, task, jobs.get(task)) for task in {**jobs, **self._runs}]

    def logs_of(self, row: Listed) -> JobLogs:
        if row.job and not (self.query.paths and row.key in self._runs):
            self._matcher = self._matcher or LogMatcher(self.query.tasks, replace(self.query, paths=()))
            return self._matcher.logs_of(row.job)
        runs = self._runs[row.key]
        outputs = (file.path for file in runs[0].files if runs[0].kind == "printed" and file.role == "log")
        return JobLogs(replace(self.query, job=row.key, paths=self._paths), tuple(runs), tuple(outputs)[::-1])


def _is_later_part(job: SlurmJob, firsts: set[str]) -> bool:
    """One that has failed is listed all the same, since the first part's state does not show that."""
    whole, is_part, offset = job.id.partition("+")
    has_failed = job.failed_step is not None or job.state in ("OUT_OF_MEMORY", "NODE_FAIL")
    return bool(is_part) and offset != "0" and whole in firsts and not has_failed
