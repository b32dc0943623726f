"""Reads one job's log, and judges the job by it and by what Slurm says."""

import math
import time
from pathlib import Path

from dmon import catalog
from dmon.health.results import ENDED
from dmon.jobs.values import JobLogs, JobReading, Listed
from dmon.model.reading.log_file import ReadMode
from dmon.model.run import Run
from dmon.model.timeline import LATEST, Moment
from dmon.output.ending import last_line
from dmon.slurm.jobs import SlurmJob
from dmon.slurm.log_paths import CLOCKS_DIFFER_S
from dmon.snapshot import Snapshot
from dmon.snapshot.build import OpenRun
from dmon.snapshot.slurm_state import with_job_id, with_slurm_state


class JobReader:
    """A row's runs, open for as long as they are read or may grow."""

    def __init__(self, listed: Listed, logs: JobLogs) -> None:
        self.listed, self.logs = listed, logs
        self._opened: dict[Path, OpenRun] = {}
        self.is_over = False

    @property
    def is_loading(self) -> bool:
        return not all(each.run.caught_up for each in self._opened.values())

    @property
    def bytes_held(self) -> int:
        return sum(log.reader.offset for each in self._opened.values() for log in each.run.logs)

    def close(self) -> None:
        self._opened = {}

    def read(self, budget_s: float = math.inf) -> JobReading | None:
        """None if there is more to read than this time allowed."""
        before, self._opened, now = self._opened, {}, time.time()
        for files in self.logs.runs:
            opened = before.get(files.path) or catalog.open_run(files, self.logs.query, self._mode(budget_s))
            opened.run.set_files(files)
            opened.run.refresh(now, budget_s)
            self._opened[files.path] = opened
        if self.is_loading:
            return None
        job = self.listed.job
        judged = [(o.run, _judged(o, job, now)) for o in self._opened.values() if o.run.has_training]
        # Of a job's several runs, one that failed must not hide behind a later one.
        failed = (pair for pair in judged[1:] if pair[1].state == "failed" and pair[1].diagnosis)
        run, snapshot = next(failed, judged[0]) if judged else (None, None)
        snapshot = snapshot and with_job_id(snapshot, self.listed.job_id)
        self.is_over = not job.active if job else snapshot is None or snapshot.state in (*ENDED, "silent")
        problems = (problem for each in self._opened.values() for problem in each.run.problems)
        if snapshot is None:
            line = next(problems, None) or last_line(self.logs.outputs)
        else:
            line = last_line(self.logs.outputs) if snapshot.failed_without_cause else None
        return JobReading(self.listed, self.logs, True, run, snapshot, line)

    def _mode(self, budget_s: float) -> ReadMode:
        """Only a log that is read once gives its last line where no newline ends it."""
        job = self.listed.job
        return "once" if budget_s == math.inf or (job and not job.active) else "follow"


def _judged(opened: OpenRun, job: SlurmJob | None, now: float) -> Snapshot:
    if job is None:
        return opened.snapshot(now)
    snapshot = opened.snapshot(now, _end_of_job(opened.run, job))
    return with_slurm_state(snapshot, job.checked_against(opened.run.last_write) or job, opened.run)


def _end_of_job(run: Run, job: SlurmJob) -> Moment:
    """Later jobs with the same --name go on in the same folder, and their attempts are not this job's."""
    own = [a for a in run.attempts if any(str(p.start.job_id) == job.number for p in a.procs.values())]
    if not own or not (later := [a for a in run.attempts if a.number > own[-1].number and a.procs]):
        return LATEST
    launches = (run.time_of(parsed, each.time) for parsed in run.parsed_logs for each in parsed.launches)
    following = min([later[0].began, *(when for when in launches if when > own[-1].began)])
    return Moment(own[-1].number, time=min(following - 1e-3, (job.ended or math.inf) + CLOCKS_DIFFER_S))
