"""Decides, for `dmon wait`, when a run has ended or hangs for good."""

import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from dmon.actions.writers import LogWriters
from dmon.catalog import Query
from dmon.catalog.job_run import JobRunFinder
from dmon.discovery import commands
from dmon.health.failure.recovery import was_caught
from dmon.health.silence import PAUSES_SEEN, UNTIMED_SILENCE_S
from dmon.model.run import Run
from dmon.slurm.jobs import ASK_EVERY_S, SlurmJob
from dmon.snapshot import Snapshot
from dmon.snapshot.slurm_state import with_slurm_state
from dmon.stacks.target import Target, take_stacks
from dmon.stacks.values import StackReport

# The logs are read once more as the time passes, and that may take this long.
LAST_READ_S = 1.0
# After a failure the other ranks report theirs, and a launcher may restart them. The verdict is final once
# the log has been quiet for SETTLE_QUIET_S, or the verdict has lasted for SETTLE_LONGEST_S.
SETTLE_QUIET_S, SETTLE_LONGEST_S = 3.0, 30.0
# A traceback that nothing confirms may have been caught. The next step has this many of the log's longest
# pauses to prove it.
SETTLE_PAUSES = 3
# A script that caught its error may go on with other work than steps, for as long as it prints this often.
CAUGHT_QUIET_S = 30.0
# A plain log can be quiet because Python buffers it, and `dmon wait || exit` must not end a healthy job.
# By this time, NCCL's own timeout would have fired.
PLAIN_SILENCE_S = 1800.0
# A batch script that requeues its job does so within this time of the training's end.
REQUEUE_S = ASK_EVERY_S
# A harness run has this long to write again once its full disk has room.
DISK_GRACE_S = 60.0
# A finished plain log is watched until it has been quiet this long, while a process here has it open.
LAST_WORK_S = 300.0
# The same while Slurm says that its job runs, as it also does for an idle allocation.
LAST_WORK_IN_SLURM_S = 20.0


class EndedWithoutRun(Exception):
    """The Slurm job ended before it printed any training lines."""

    def __init__(self, job_id: str, summary: str, ended_well: bool = False) -> None:
        super().__init__(f"{summary} It has printed no training lines.")
        self.job_id, self.ended_well = job_id, ended_well


class RunWaiter:
    """Polls the run and Slurm, and decides when the run's state is final."""

    def __init__(self, query: Query, is_named: bool = False) -> None:
        self._query, self.finder, self._is_named = query, JobRunFinder(query), is_named
        self._run: Run | None = None
        self._job: SlurmJob | None = None
        self._job_id: str | None = None
        self._input_ended = False
        self._writers: LogWriters | None = None
        self._disk_was_full = -math.inf
        self._command, self._command_was_running = commands.CommandWatch(), False
        # The attempt and step at which the log shows a failure, and since when.
        self._failed: tuple[tuple[int, int | None], float] | None = None

    @property
    def has_run(self) -> bool:
        return self._run is not None

    def poll(self, deadline: float = math.inf) -> Snapshot | None:
        self._input_ended = self._query.input_ended.is_set()
        self._run, run = self.finder.poll(self._input_ended, deadline + LAST_READ_S)
        if self._run is None or run is None:
            job = self._query.slurm_job
            if (
                job
                and not job.active
                and not self.finder.names_array
                and time.time() > job.asked + SETTLE_QUIET_S
            ):
                raise EndedWithoutRun(job.id, job.summary, job.state == "COMPLETED" and not job.failed_step)
            return None
        # Inside the job, Slurm has nothing to add: whatever ends the job ends this process too.
        job_id = self._query.job or run.job_id
        self._job_id = None if job_id in self.finder.enclosing else job_id
        is_busy = run.state == "running" and run.quiet_s < SETTLE_QUIET_S
        job = None if is_busy else self._query.slurm.wait_for(self._job_id)
        self._job = job and self._query.job_behind(self._run.files, self._job_id, self._run.last_write)
        # The last lines of a job that has ended may still be on their way.
        if self._job and (self._job.active or run.quiet_s >= SETTLE_QUIET_S):
            run = with_slurm_state(run, self._job, self._run)
        if self._input_ended and run.state in ("running", "starting", "silent"):
            return replace(run, state="silent", remark="The input has ended. The log gives no reason.")
        return run

    def next_run(self, run: Snapshot) -> Path | None:
        """The one that the command of `dmon run` has gone on with, unless the user has named this one."""
        return commands.next_run(run.path) if run.state == "finished" and not self._is_only(run) else None

    def _is_only(self, run: Snapshot) -> bool:
        return self._is_named or run.path in self._query.paths

    def _command_may_go_on(self, run: Snapshot) -> bool:
        """It may train again, or fail. What it has logged at its end is read once more."""
        was_running = self._command_was_running
        has_moved_on = self._is_only(run) and commands.next_run(run.path) is not None
        self._command_was_running = not has_moved_on and self._command.is_running(run.path)
        return was_running or self._command_was_running

    def is_over(self, run: Snapshot, out_of_time: bool) -> bool:
        if self._input_ended:
            return True
        if run.state in ("failed", "stopped"):
            return self._has_settled(run, out_of_time) and not self._may_be_requeued(run, out_of_time)
        self._failed = None
        if run.state == "finished" and self._command_may_go_on(run):
            return False
        if run.concern == "disk_full":
            self._disk_was_full = time.monotonic()
        # A job goes on training while it cannot log, and takes a moment to show that once it can.
        if run.state in ("silent", "hung") and time.monotonic() < self._disk_was_full + DISK_GRACE_S:
            return False
        if run.state == "silent" and run.diagnosis is None:
            if run.format == "harness":
                # Old times in a file that has just changed are those of a copy, or of a clock that is behind.
                return out_of_time or self._unchanged_s() >= 2 * SETTLE_QUIET_S
            return bool(self._query.hang_after) or run.quiet_s > PLAIN_SILENCE_S
        if run.state == "finished" and run.format != "harness":
            return out_of_time or not self._may_still_fail(run)
        # A run that has diverged and not recovered is alive, but has failed.
        return run.state in ("finished", "hung") or run.diagnosis is not None

    def stacks_if_silent(self, run: Snapshot) -> StackReport | None:
        """Whoever waits may cancel the job next, and a plain log would then never say where it hung."""
        if self._run is None or self._input_ended or run.state != "silent" or run.format == "harness":
            return None
        return take_stacks(replace(Target.of_run(self._run, run), job_id=self._query.job or run.job_id))

    def _unchanged_s(self) -> float:
        return (
            abs(time.time() - max(log.reader.modified for log in self._run.logs)) if self._run else math.inf
        )

    def _may_still_fail(self, run: Snapshot) -> bool:
        """A plain log has finished at its last step, and a save or an upload may follow."""
        if self._run is None or run.quiet_s >= LAST_WORK_S or (self._job and not self._job.active):
            return False
        if run.quiet_s < (LAST_WORK_IN_SLURM_S if self._job else SETTLE_QUIET_S):
            return True
        self._writers = self._writers or LogWriters([log.spec.path for log in self._run.logs])
        return self._writers.any_left()

    def _has_settled(self, run: Snapshot, out_of_time: bool) -> bool:
        if self._failed is None or self._failed[0] != (run.attempts, run.step):
            self._failed = ((run.attempts, run.step), time.time())
        followed, since, settle_s = self._run, self._failed[1], SETTLE_QUIET_S
        if followed and run.format != "harness" and (self._job is None or self._job.active):
            findings = [each for log in followed.logs for each in log.findings_after_last_step]
            errors = [each for each in findings if each.role != "hint"]
            if errors and all(each.role != "outside" and was_caught(each) for each in errors):
                prints_on = followed.last_write > since + SETTLE_QUIET_S
                is_quiet = run.quiet_s >= max(self._next_step_s(run, followed), CAUGHT_QUIET_S)
                return is_quiet or (out_of_time and not prints_on)
            if not any(each.fatal or each.role in ("exit", "outside") for each in findings):
                settle_s = self._next_step_s(run, followed)
        return (
            out_of_time or run.quiet_s >= settle_s or time.time() >= since + max(settle_s, SETTLE_LONGEST_S)
        )

    def _next_step_s(self, run: Snapshot, followed: Run) -> float:
        """How long the step that would prove an error harmless may take."""
        # The times in the log, and those at which its lines came, which buffering can make much rarer.
        times = (followed.attempts[-1].progress.time[-PAUSES_SEEN:], [when for when, _ in followed.arrivals])
        pauses = np.concatenate([np.diff(each) for each in times])
        if not len(pauses := pauses[pauses > 0]):
            # Inside a job, a wrong verdict is likely to cancel it.
            return UNTIMED_SILENCE_S if self.finder.enclosing else SETTLE_LONGEST_S
        return min(max(SETTLE_PAUSES * float(pauses.max()), SETTLE_QUIET_S), PLAIN_SILENCE_S)

    def _may_be_requeued(self, run: Snapshot, out_of_time: bool) -> bool:
        """Whether Slurm may still requeue the job."""
        if self._job is None or self._run is None:
            return not (out_of_time or self._job_id is None or self._query.slurm.has_asked(self._job_id))
        if out_of_time or not self._job.active:
            return False
        grace_s = REQUEUE_S if run.state == "stopped" else 0.0
        ended = min(self._run.last_write, self._failed[1] if self._failed else math.inf)
        return self._job.state == "COMPLETING" or self._job.asked < ended + grace_s
