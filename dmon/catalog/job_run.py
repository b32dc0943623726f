"""Picks the run that `dmon wait` may judge: never another job's, and never what an earlier job left."""

import os
import time
from dataclasses import replace
from pathlib import Path

from dmon.catalog.live_runs import LiveRuns
from dmon.catalog.progress import percent_read
from dmon.catalog.query import Query
from dmon.catalog.runs import PEEK_S, nothing_found, several_runs
from dmon.catalog.tasks import names_array
from dmon.discovery import commands
from dmon.discovery.files import RunFiles
from dmon.errors import InputError
from dmon.model.run import ReadState, Run
from dmon.slurm.log_paths import CLOCKS_DIFFER_S
from dmon.snapshot import Snapshot
from dmon.snapshot.build import OpenRun
from dmon.snapshot.slurm_state import ends_with_requeue


class StillReading(Exception):
    """The time has passed in the middle of a run's files, whose first part says nothing of how it stands."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"{percent_read(run)} of {run.files.name} had been read.")


class JobRunFinder:
    """Waits for the one run that a query means. Inside a Slurm job, that is the job's own current attempt."""

    def __init__(self, query: Query) -> None:
        # Inside a job, what an earlier job of its chain has written must not count as its own.
        query = replace(query, joins=query.joins and not _enclosing_ids())
        self._query, self._runs = query, LiveRuns(query)
        self._opened: OpenRun | None = None
        self._known_runs: set[Path] = set()
        self.waiting_for = ""
        self.names_array = False
        # The ids of the Slurm job that this process runs in: its number, and its name as an array's task.
        self.enclosing = _enclosing_ids()
        self._began = self._job_began = time.time()
        self._knows_start = False
        self._outputs: set[Path] = set()
        # The job whose run is wanted, where the command line names no other.
        self._is_for_enclosing = bool(self.enclosing) and query.job in (None, *self.enclosing)
        self._is_requeued = self._is_for_enclosing and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        self._shows_old_end = self._is_requeued
        if self._is_for_enclosing and (job := query.slurm.wait_for(self.enclosing[0])):
            self._job_began, self._knows_start = job.started or self._began, job.started is not None
            self._outputs = {path.resolve() for path in job.outputs}

    def poll(self, final: bool, deadline: float) -> tuple[Run | None, Snapshot | None]:
        """The run and its snapshot, or neither while it has not begun. `final` marks the last poll.

        Raises `StillReading` if the logs are not read by this time of the monotonic clock.
        """
        with self._query.progress.looking_in(self._query.where):
            return self._poll(final, deadline)

    def _poll(self, final: bool, deadline: float) -> tuple[Run | None, Snapshot | None]:
        self._runs = LiveRuns(self._query) if final else self._runs
        if self._runs.relist() and not self._is_for_enclosing:
            self.names_array = names_array(self._query, self._runs.found.runs)
        if self.names_array:
            return None, None
        gone = self._opened is not None and not self._runs.exists(self._opened.run.files.path)
        # Slurm's output file stops being a run of its own once the harness's folder appears.
        if self._opened is None or final or (gone and (self._query.job or self.enclosing)):
            self._opened = self._choose(deadline) or self._opened
        if self._opened is None:
            if final:
                raise InputError(
                    next(iter(self._runs.problems), nothing_found(self._query, self._runs.found))
                )
            return None, None
        run = self._opened.run
        self._query.progress.show_run(run)
        run.refresh(time.time(), max(deadline - time.monotonic(), PEEK_S))
        if time.monotonic() >= deadline and not run.caught_up:
            raise StillReading(run)
        snapshot = self._opened.snapshot(time.time())
        if self._is_left_over(run, snapshot):
            self.waiting_for = f"{snapshot.name} holds only an earlier attempt. Waiting for the next to log."
            return None, None
        return run, snapshot

    def _choose(self, deadline: float) -> OpenRun | None:
        runs = [files for files in self._runs.candidates if self._is_run(files, deadline)]
        if not runs:
            self._refuse_unreadable()
        job = self._query.slurm_job
        self.waiting_for = job.summary if job else f"Waiting for a run in {self._query.where}."
        if not runs:
            self.waiting_for = " ".join([self.waiting_for, *self._runs.problems[:1]])
        if self._is_for_enclosing and runs:
            runs = self._of_enclosing_job(runs)
            self.waiting_for = (
                f"Waiting for the run of job {self.enclosing[0]} in {self._query.where}. "
                "To watch another job's, pass --job ID."
            )
        if first := commands.in_turn([files.path for files in runs])[:1]:
            runs = [files for files in runs if files.path in first]
        if len(runs) > 1:
            raise several_runs(self._query, [files.name for files in runs])
        self._runs.keep_only({files.path for files in runs})
        return self._runs.open(runs[0].path) if runs else None

    def _is_run(self, files: RunFiles, deadline: float) -> bool:
        """The folder may hold many long runs of other jobs, so each is read only a little, and once."""
        while files.path not in self._known_runs:
            self._query.progress.show_run(run := self._runs.open(files.path).run)
            if (state := self._runs.probe(files, PEEK_S)) is ReadState.NO_TRAINING:
                return False
            if state is not ReadState.UNDECIDED:
                self._known_runs.add(files.path)
            elif time.monotonic() >= deadline:
                raise StillReading(run)
        return True

    def _refuse_unreadable(self) -> None:
        """Waiting cannot help a log of a newer format. A stray file in the folder is no reason to give up."""
        for files in self._runs.found.runs:
            if files.path in self._query.paths or (files.path.is_dir() and not self.enclosing):
                for log in self._runs.open(files.path).run.logs:
                    if log.problem and not log.has_io_error:
                        raise InputError(f"{log.spec.path} {log.problem}")

    def _of_enclosing_job(self, runs: list[RunFiles]) -> list[RunFiles]:
        if own := [files for files in runs if self._is_own(files) and self._is_fresh(files)]:
            return own
        if len(runs) == 1 and (self._query.run or runs[0].path in self._query.paths):
            return runs
        # A log that names no job may be this one's, unless it is older. It is taken only where it is alone.
        possible = any(files.job_id is None and self._is_fresh(files) for files in runs)
        return runs if possible else []

    def _is_own(self, files: RunFiles) -> bool:
        is_jobs_output = (file.path.resolve() in self._outputs for file in files.files)
        return files.job_id in self.enclosing or any(is_jobs_output)

    def _is_fresh(self, files: RunFiles) -> bool:
        """Whether it was written since this job began, as far as that is known."""
        if self._is_requeued:
            return files.modified >= self._job_began
        if self._is_own(files):
            return not self._knows_start or files.modified >= self._job_began - CLOCKS_DIFFER_S
        # The job before this one may have written under the same --name until a moment ago.
        return files.modified >= (self._began if files.job_id else self._job_began - CLOCKS_DIFFER_S)

    def _is_left_over(self, run: Run, snapshot: Snapshot) -> bool:
        if self._is_for_enclosing and not self._is_fresh(run.files):
            return True
        self._shows_old_end &= ends_with_requeue(snapshot)
        return self._shows_old_end


def _enclosing_ids() -> tuple[str, ...]:
    job, array, task = (os.environ.get(f"SLURM_{name}_ID") for name in ("JOB", "ARRAY_JOB", "ARRAY_TASK"))
    return () if not job else (job, f"{array}_{task}") if array and task else (job,)
