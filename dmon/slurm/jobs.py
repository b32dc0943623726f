"""A Slurm job, and the fields that all of Slurm's commands write alike."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dmon.slurm.patterns import NO_TASK, expand

# A controller serves thousands of users, so a watcher asks it twice a minute at most.
ASK_EVERY_S = 30.0
# A job id that comes from a log goes on a command line only in this form: a number, or an array's task.
JOB_ID = re.compile(r"[0-9]{1,10}(?:_[0-9]{1,10})?")

# The names are those of `job_state_string` in Slurm's source.
_WAITING = ("PENDING", "CONFIGURING", "RESV_DEL_HOLD")
_QUEUED = (*_WAITING, "EXPEDITING", "SUSPENDED", "SPECIAL_EXIT", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED")
# Only these end a job, so that a state of a later release ends no watch. REVOKED is not among them: it
# marks this cluster's copy of a job that another cluster of the federation runs.
_ENDED = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "DEADLINE", "PREEMPTED"),
    *("NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY"),
)
STEP_FAILURES = ("OUT_OF_MEMORY", "NODE_FAIL")
_LENGTH = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d\d)")
_TASK_RANGE = re.compile(r"(\d{1,7})(?:-(\d{1,7})(?::([1-9]\d*))?)?")


class FailedStep(NamedTuple):
    """A step that the accounting lists as OUT_OF_MEMORY or NODE_FAIL."""

    id: str
    state: str
    nodes: str | None

    @property
    def line(self) -> str:
        return " ".join(filter(None, self))


@dataclass(frozen=True)
class SlurmJob:
    """What `scontrol`, `squeue` or `sacct` said about one job."""

    # As squeue shows it: 12_3 for an array's task, whose own number may mean the whole array to scancel,
    # 12_[4-9] for the tasks that have not started, and 12+1 for a part of a heterogeneous job.
    id: str
    number: str
    # When Slurm was asked, on this host's clock.
    asked: float
    state: str
    # The command that answered.
    source: str
    name: str = ""
    # Why it waits, or why it ended.
    reason: str | None = None
    user_id: int | None = None
    user: str | None = None
    submitted: float | None = None
    started: float | None = None
    ended: float | None = None
    # When its time limit ends it, on this host's clock.
    deadline: float | None = None
    restarts: int = 0
    # In Slurm's short form, such as node[01-04].
    nodes: str | None = None
    work_dir: Path | None = None
    # Empty where Slurm does not tell them.
    outputs: tuple[Path, ...] = ()
    # False for one that `srun` or `salloc` began, which prints to a terminal.
    is_batch: bool = True
    exit_code: int = 0
    signal: int = 0
    # The controller tells only the script and its arguments.
    submit_line: str | None = None
    # Only the accounting knows these.
    cancelled_by: int | None = None
    failed_step: FailedStep | None = None

    @property
    def array(self) -> str | None:
        return self.id.partition("_")[0] if "_" in self.id else None

    @property
    def is_array(self) -> bool:
        """Whether it stands for an array's tasks that have not started."""
        return "[" in self.id

    @cached_property
    def task_ranges(self) -> list[range]:
        """The indices of those tasks."""
        found = _TASK_RANGE.findall(self.id.partition("[")[2].partition("%")[0])
        return [range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in found]

    @property
    def count(self) -> int:
        """How many jobs it stands for."""
        return sum(map(len, self.task_ranges)) or 1

    @property
    def has_started(self) -> bool:
        return bool(self.restarts) or self.started is not None or self.state not in (*_WAITING, "CANCELLED")

    @property
    def queued(self) -> bool:
        return self.state in _QUEUED

    @property
    def active(self) -> bool:
        return self.state not in _ENDED

    @property
    def summary(self) -> str:
        """The job's state as a sentence."""
        if self.state == "SUSPENDED":
            return f"Job {self.id} is suspended."
        if self.queued:
            again = " again" if self.restarts else ""
            return f"Job {self.id} is queued{again}: {self.reason or 'no reason given'}."
        text = f"Slurm says that job {self.id} is {self.state}{f' ({self.detail})' if self.detail else ''}"
        if (step := self.failed_step) and step.state != self.state:
            return f"{text}, and that its step {step.id} is {step.state}."
        return f"{text}."

    @property
    def detail(self) -> str | None:
        if (
            self.state == "FAILED"
            and self.reason in (None, "NonZeroExitCode")
            and self.exit_code + self.signal
        ):
            return f"signal {self.signal}" if self.signal else f"exit code {self.exit_code}"
        return f"by user {self.cancelled_by}" if self.cancelled_by not in (None, os.getuid()) else self.reason

    def output_path(self, pattern: str, host: str | None = None, unique_id: str | None = None) -> Path:
        """The file that a pattern of `sbatch --output` means. A batch script is task 0 on node 0."""
        array, _, index = self.id.partition("_")
        task, own = int(index) if index.isdecimal() else NO_TASK, int(self.number)
        first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", self.nodes or "").partition(",")[0]
        letters: dict[str, int | str | None] = {
            "A": int(array) if index else own,
            "a": task,
            "b": task % 10,
            "J": own,
            "j": own,
            "r": self.restarts,
            "N": host or first_node,
            "n": 0,
            "s": "batch",
            "t": 0,
            "S": unique_id,
            "u": self.user,
            "x": self.name,
        }
        return Path(self.work_dir or "", expand(pattern, letters))

    @property
    def default_output(self) -> Path:
        return self.output_path("slurm-%A_%a.out" if self.array else "slurm-%j.out")

    def checked_against(self, last_write: float) -> "SlurmJob | None":
        """This job as a log's last write shows it. None if the log is of an older job with the same id."""
        # A requeue resets `submitted`.
        if not self.restarts and self.submitted is not None and self.submitted > last_write + ASK_EVERY_S:
            return None
        if self.queued and last_write > self.asked:
            # It has written since Slurm said that it was queued.
            return replace(self, state="RUNNING", reason=None, started=self.started or self.asked)
        return self


def with_true_times(job: SlurmJob) -> SlurmJob:
    """Slurm also gives the times that it expects, and a start for a job that was cancelled in the queue."""
    never_ran = job.queued or (job.state == "CANCELLED" and not job.nodes and job.started == job.ended)
    return replace(job, started=None if never_ran else job.started, ended=None if job.active else job.ended)


def with_outputs(
    job: SlurmJob, given: list[str], host: str | None = None, unique_id: str | None = None
) -> SlurmJob:
    """What Slurm has expanded already may hold a percent sign of its own, so both forms are kept."""
    forms = ((job.output_path(each, host, unique_id), Path(job.work_dir or "", each)) for each in given)
    return replace(job, outputs=tuple(dict.fromkeys(path for both in forms for path in both)))


def exit_status(text: str | None) -> tuple[int, int]:
    """The exit code and the signal, from `1:0` or from a wait status."""
    code, colon, signal = (text or "").partition(":")
    if not code.isdecimal() or (colon and not signal.isdecimal()):
        return 0, 0
    return (int(code), int(signal)) if colon else (int(code) >> 8, int(code) & 0x7F)


def seconds(length: str | None) -> int | None:
    if not (found := _LENGTH.fullmatch(length or "")):
        return None
    days, hours, minutes, rest = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest
