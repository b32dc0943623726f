"""Watches one run, without a screen, until it ends or hangs."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from dmon import catalog
from dmon.catalog import Query
from dmon.control.slurm import JobWatch
from dmon.discovery.files import RunFiles
from dmon.live.runs import LiveRuns
from dmon.model.run import Run
from dmon.snapshot import Snapshot

POLL_S, REST_COSTS = 0.5, 5
# After a failure the other ranks have their say, and a launcher may restart them. The verdict stands once the
# log has been quiet for the first time, or has held for the second.
SETTLE_QUIET_S, SETTLE_LONGEST_S = 3.0, 30.0
# A plain log can be quiet because Python buffers it, and `dmon wait || scancel` must not end a healthy job.
# By this time, NCCL's own timeout would have spoken.
PLAIN_SILENCE_S = 1800.0
# A log that names no job, and was last written this long before the enclosing job began, is another job's.
EARLIER_JOB_S = 5.0


def wait(query: Query, timeout_s: float | None, seen: Callable[[Snapshot], None]) -> Snapshot | None:
    """The run as it ended or hung, or None if the time passed first. `seen` gets every look at it."""
    waiting = _Waiting(query)
    deadline = time.monotonic() + (timeout_s or math.inf)
    while True:
        began = time.thread_time()
        if (run := waiting.look()) is not None:
            seen(run)
            if waiting.is_over(run, hurried=time.monotonic() >= deadline):
                return run
        if time.monotonic() >= deadline:
            return None
        rest_s = max(POLL_S, (time.thread_time() - began) * REST_COSTS)
        time.sleep(max(min(rest_s, deadline - time.monotonic()), 0))


class _Waiting:
    def __init__(self, query: Query) -> None:
        self._query, self._runs, self._slurm = query, LiveRuns(query), JobWatch(query.slurm_job)
        self._enclosing = os.environ.get("SLURM_JOB_ID")
        self._began = time.time()
        self._path: Path | None = None
        self._failed_since: float | None = None

    def look(self) -> Snapshot | None:
        self._runs.relist()
        if self._path is None or (self._query.job and not self._runs.is_there(self._path)):
            chosen = self._choose()
            self._path = chosen.path if chosen else self._path
        if self._path is None:
            return None
        observer = self._runs.observer(self._path)
        observer.run.refresh(time.time())
        return None if self._awaits_requeue(observer.run) else observer.snapshot(time.time())

    def is_over(self, run: Snapshot, hurried: bool) -> bool:
        if run.state == "silent":
            job = self._slurm.job(run.job_id, wait=True)
            if job and job.could_write(time.time() - run.quiet_s) and (job.queued or not job.active):
                return not job.queued
            return (
                run.format == "harness" or self._query.hang_after is not None or run.quiet_s > PLAIN_SILENCE_S
            )
        if run.state not in ("failed", "stopped"):
            self._failed_since = None
            # A run that has diverged for good is alive, but has failed.
            return run.state in ("finished", "hung") or run.diagnosis is not None
        self._failed_since = self._failed_since or time.time()
        if (
            not hurried
            and run.quiet_s < SETTLE_QUIET_S
            and time.time() < self._failed_since + SETTLE_LONGEST_S
        ):
            return False
        # Inside the job, a requeue ends this process too.
        job = None if run.job_id == self._enclosing else self._slurm.job(run.job_id, wait=True)
        if job is None or not job.could_write(time.time() - run.quiet_s):
            return True
        begun_again = job.restarts > 0 and (job.started or 0) > time.time() - run.quiet_s
        return not (job.queued or (job.active and (begun_again or run.state == "stopped")))

    def _choose(self) -> RunFiles | None:
        runs = [files for files in self._runs.candidates if self._runs.is_run(files)]
        if self._enclosing and not (self._query.run or self._query.job):
            if own := [files for files in runs if files.job_id == self._enclosing]:
                runs = own
            elif not (len(runs) == 1 and runs[0].path in self._query.paths):
                # The others belong to other jobs, and this job's has not begun.
                since = self._job_began() - EARLIER_JOB_S
                fresh = [files for files in runs if files.job_id is None and files.modified >= since]
                runs = runs if fresh else []
        if len(runs) > 1:
            raise catalog.several_runs(self._query, [files.name for files in runs])
        self._runs.keep_only({files.path for files in runs})
        return runs[0] if runs else None

    def _awaits_requeue(self, run: Run) -> bool:
        """A requeued batch script starts this command before the job has added to what its last
        attempt wrote.
        """
        requeued = self._enclosing and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        return bool(
            requeued and run.files.job_id in (None, self._enclosing) and run.heard < self._job_began()
        )

    def _job_began(self) -> float:
        job = self._slurm.job(self._enclosing, wait=True)
        return job.started if job and job.started else self._began
