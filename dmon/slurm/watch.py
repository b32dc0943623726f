"""Keeps Slurm's latest answers, and renews them on threads, so that a slow controller blocks nothing."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from dmon.slurm import commands, jobs, listings, scontrol
from dmon.slurm.jobs import JOB_ID, SlurmJob
from dmon.slurm.listings import NoAnswer


class JobWatch:
    """What Slurm knows of one job, or of an array's tasks.

    A command sends all its queries through one of these, which limits them to two a minute.
    """

    def __init__(self) -> None:
        # By id. The dictionary is replaced with each answer, and never changed.
        self.known: dict[str, SlurmJob] = {}
        self.answers = 0
        # By id and by number. They still tell where the logs are once Slurm has forgotten a job.
        self._seen: dict[str, SlurmJob] = {}
        self._current: list[SlurmJob] | None = None
        self._accounted: list[SlurmJob] = []
        self._merging = threading.Lock()
        self._asked, self._asked_about = -math.inf, ""
        self._asking: list[threading.Thread] = []

    def job(self, job_id: str | None, wait_s: float = 0.0) -> SlurmJob | None:
        if job_id is None or not (JOB_ID.fullmatch(job_id) or job_id in self.known):
            return None
        self.renew(job_id, wait_s)
        job = self.last(job_id)
        return job if job and (job.id in self.known or job_id not in self._seen) else None

    def wait_for(self, job_id: str | None) -> SlurmJob | None:
        return self.job(job_id, commands.TIMEOUT_S)

    def last(self, job_id: str | None) -> SlurmJob | None:
        """The last answer, however old."""
        array, _, index = (job_id or "").partition("_")
        if (job := self._seen.get(job_id or "")) or not index.isdecimal():
            return job
        waiting = (each for each in self.tasks(array) if any(int(index) in r for r in each.task_ranges))
        return next((replace(each, id=f"{array}_{index}", outputs=()) for each in waiting), None)

    def tasks(self, array: str | None) -> list[SlurmJob]:
        return [job for job in self.known.values() if array and job.array == array]

    def has_asked(self, job_id: str) -> bool:
        return self._asked_about in (job_id, job_id.partition("_")[0]) or not JOB_ID.fullmatch(job_id)

    def renew(self, job_id: str = "", wait_s: float = 0.0) -> None:
        if time.monotonic() >= self._asked + jobs.ASK_EVERY_S:
            self._asked = time.monotonic()
            # The answer on an array covers each of its tasks.
            self._asked_about = self._asked_about if self.has_asked(job_id) else job_id
            self._asking = [
                threading.Thread(target=ask, name="slurm", daemon=True) for ask in self._queries()
            ]
            for thread in self._asking:
                thread.start()
        deadline = time.monotonic() + wait_s
        for thread in self._asking:
            thread.join(max(deadline - time.monotonic(), 0))

    def _queries(self) -> list[Callable[[], None]]:
        return [self._ask_about_job]

    def _ask_about_job(self) -> None:
        """If the controller does not answer, its last answer is kept."""
        job_id = self._asked_about
        now, done = time.time(), commands.run_slurm("scontrol", "show", "job", job_id)
        if done and done.returncode == 0 and (found := scontrol.parse_jobs(done.stdout, now)):
            self._take(current=found)
        elif done and "Invalid job id" in done.stderr:
            self._take(current=[])
        # The controller forgets a job or a task minutes after its end, and does not tell how a step ended.
        if not self._current or any(not job.active or job.array == job_id for job in self._current):
            with suppress(NoAnswer):
                self._take(accounted=listings.accounted(job_id))

    def _take(self, current: list[SlurmJob] | None = None, accounted: list[SlurmJob] | None = None) -> None:
        with self._merging:
            self._current = self._current if current is None else current
            self._accounted = self._accounted if accounted is None else accounted
            known = _merged(self._current, self._accounted, self.known)
            by_number = {job.number: job for job in sorted(known.values(), key=lambda job: not job.is_array)}
            self._seen, self.known = {**self._seen, **by_number, **known}, known
            self.answers += 1


class UserJobs(JobWatch):
    """All of this user's jobs, from one call of squeue and one of sacct, neither waiting for the other."""

    def __init__(self, days: float) -> None:
        super().__init__()
        self.days = days
        # For each command that has come back: why it gave no answer the last time, or None.
        self.problems: dict[str, str | None] = {}

    def has_asked(self, job_id: str) -> bool:
        return True

    def _queries(self) -> list[Callable[[], None]]:
        return [
            lambda: self._ask("squeue", lambda: self._take(current=listings.queue())),
            lambda: self._ask("sacct", lambda: self._take(accounted=listings.recent(self.days))),
        ]

    def _ask(self, command: str, ask: Callable[[], None]) -> None:
        problem = None
        try:
            ask()
        except NoAnswer as error:
            problem = str(error)
        with self._merging:
            self.problems = {**self.problems, command: problem}


def _merged(
    current: list[SlurmJob] | None, accounted: list[SlurmJob], before: dict[str, SlurmJob]
) -> dict[str, SlurmJob]:
    """The controller's word counts. The accounting adds older jobs, and how steps ended."""
    known = {job.id: job for job in before.values() if not job.active}
    for job in accounted:
        # The accounting lags, and goes on listing as running a job whose end it has missed.
        if not job.active or current is None:
            earlier = before.get(job.id, job)
            known[job.id] = replace(job, outputs=earlier.outputs or job.outputs)
    in_accounting = {job.id: job for job in accounted}
    for job in current or ():
        other = in_accounting.get(job.id)
        if other and not other.active and job.active and other.asked > job.asked + jobs.ASK_EVERY_S / 2:
            # The controller has stopped answering, and the job has ended since.
            continue
        job = replace(job, submit_line=other.submit_line) if other and other.submit_line else job
        if other and other.started == job.started:
            job = replace(job, failed_step=other.failed_step, cancelled_by=other.cancelled_by)
        known[job.id] = job
    arrays = {job.array for job in known.values()}
    return {job.id: job for job in known.values() if not _has_old_id(job, arrays)}


def _has_old_id(job: SlurmJob, arrays: set[str | None]) -> bool:
    """The accounting may learn of a task's end before its index, and then lists it under its array's id."""
    has_run = job.state in ("COMPLETED", "FAILED") and job.is_array
    return job.source == "sacct" and (has_run or job.id in arrays)
