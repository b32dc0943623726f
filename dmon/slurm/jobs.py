"""Asks `scontrol` about a job. Without Slurm, or without an answer, the job is None."""

import math
import os
import re
import subprocess
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from dmon.slurm.patterns import NO_TASK, expand

# A controller serves thousands of users, so a watcher asks it twice a minute at most.
ASK_EVERY_S = 30.0
TIMEOUT_S = 10.0
# A job id that comes from a log goes on a command line only in this form: a number, or an array's task.
JOB_ID = re.compile(r"[0-9]{1,10}(?:_[0-9]{1,10})?")

# The names are those of `job_state_string` in Slurm's source.
_QUEUED = (
    *("PENDING", "CONFIGURING", "EXPEDITING", "SUSPENDED", "SPECIAL_EXIT", "RESV_DEL_HOLD"),
    *("REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED"),
)
# Only these end a job, so that a state of a later release ends no watch. REVOKED is not among them: it
# marks this cluster's copy of a job that another cluster of the federation runs.
_ENDED = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "DEADLINE", "PREEMPTED"),
    *("NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY"),
)
_IDS = re.compile(
    r"JobId=(?P<number>\d+) (?:ArrayJobId=(?P<array>\d+) ArrayTaskId=(?:(?P<task>\d+) |(?P<tasks>\S+)))?"
)
_LENGTH = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")


@dataclass(frozen=True)
class SlurmJob:
    """What `scontrol show job` said about one job."""

    # As squeue shows it: 12_3 for an array's task, whose own number may mean the whole array to scancel.
    id: str
    number: str
    # When Slurm was asked, on this host's clock.
    asked: float
    state: str
    # Why it waits, or why it ended.
    reason: str | None
    user_id: int | None
    submitted: float | None
    started: float | None
    # When its time limit ends it, on this host's clock.
    deadline: float | None
    restarts: int
    # In Slurm's short form, such as node[01-04].
    nodes: str | None
    work_dir: Path | None
    outputs: tuple[Path, ...]
    # It is an array's tasks that have not started, and `id` means the whole array.
    is_array: bool = False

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
        return f"Slurm says that job {self.id} is {self.state}{f' ({self.reason})' if self.reason else ''}."

    def checked_against(self, last_write: float) -> "SlurmJob | None":
        """This job as a log's last write shows it. None if the log is of an older job with the same id."""
        # A requeue resets `submitted`.
        if not self.restarts and self.submitted is not None and self.submitted > last_write + ASK_EVERY_S:
            return None
        if self.queued and last_write > self.asked:
            # It has written since Slurm said that it was queued.
            return replace(self, state="RUNNING", reason=None, started=self.started or self.asked)
        return self


def run_slurm(*command: str) -> subprocess.CompletedProcess[str] | None:
    environment = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    try:
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            env=environment,
            stdin=subprocess.DEVNULL,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None


def parse_job(text: str, job_id: str, now: float) -> SlurmJob | None:
    # An array's own id lists all its tasks, and is also the id of one of them.
    records = [record for record in text.split("\n\n") if record.strip()]
    record = next((each for each in records if each.startswith(f"JobId={job_id} ")), "".join(records[:1]))

    def field(name: str, pattern: str = r"\S+") -> str | None:
        # After the first line, which holds the job's name: that can be anything.
        found = re.search(rf"(?:^|\s){name}=({pattern})", record.partition("\n")[2])
        return found[1] if found and found[1] not in ("None", "(null)") else None

    def number(name: str, pattern: str = r"\d+(?!\S)") -> int | None:
        digits = re.search(r"\d+(?=\)?$)", field(name, pattern) or "")
        return int(digits[0]) if digits else None

    if (state := field("JobState")) is None or (ids := _IDS.match(record)) is None:
        return None
    limit, used = _seconds(field("TimeLimit")), _seconds(field("RunTime"))
    deadline = now + limit - used if state == "RUNNING" and limit is not None and used is not None else None
    work_dir, restarts = field("WorkDir", ".+"), number("Restarts") or 0
    task, own = int(ids["task"] or NO_TASK), int(ids["number"])
    # A batch script is task 0 on node 0 of the step "batch".
    letters: dict[str, int | str | None] = {
        "A": int(ids["array"] or own),
        "a": task,
        "b": task % 10,
        "J": own,
        "j": own,
        "r": restarts,
        "N": field("BatchHost"),
        "n": 0,
        "s": "batch",
        "t": 0,
        "S": field("SLUID"),
        "u": field("UserId", r"[^\s(]+"),
        "x": record.partition("\n")[0].partition("JobName=")[2],
    }
    given = filter(None, (field(name, ".+") for name in ("StdOut", "StdErr")))
    # What scontrol has expanded already may hold a percent sign of its own, so both forms are kept.
    paths = dict.fromkeys(form for path in given for form in (expand(path, letters), path))
    return SlurmJob(
        id=f"{ids['array']}_{ids['task']}" if ids["task"] else job_id,
        number=ids["number"],
        asked=now,
        state=state,
        reason=field("Reason"),
        user_id=number("UserId", r"\S*\(\d+\)"),
        submitted=number("SubmitTime"),
        started=None if state in _QUEUED else number("StartTime"),
        deadline=deadline,
        restarts=restarts,
        nodes=field("NodeList"),
        work_dir=Path(work_dir) if work_dir else None,
        outputs=tuple(Path(work_dir or "", path) for path in paths),
        is_array=bool(ids["tasks"]),
    )


def _seconds(length: str | None) -> int | None:
    if not (found := _LENGTH.fullmatch(length or "")):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


class JobWatch:
    """Slurm's latest answer about a job, renewed on a thread so that a slow controller blocks nothing.

    A command sends all its queries through one of these, which limits them to two a minute.
    """

    def __init__(self) -> None:
        # The last answer, which still tells where the logs are once Slurm has forgotten the job.
        self.last: SlurmJob | None = None
        self._is_forgotten = False
        self._asked, self._asked_about = -math.inf, ""
        self._asking: threading.Thread | None = None

    def job(self, job_id: str | None, wait_s: float = 0.0) -> SlurmJob | None:
        if job_id is None or not JOB_ID.fullmatch(job_id):
            return None
        if time.monotonic() >= self._asked + ASK_EVERY_S:
            self._asked, self._asked_about = time.monotonic(), job_id
            self._asking = threading.Thread(target=self._ask, args=(job_id,), name="slurm", daemon=True)
            self._asking.start()
        if self._asking:
            self._asking.join(wait_s)
        job = self.last
        return job if job and job_id in (job.id, job.number) and not self._is_forgotten else None

    def wait_for(self, job_id: str | None) -> SlurmJob | None:
        return self.job(job_id, TIMEOUT_S)

    def has_asked(self, job_id: str) -> bool:
        return job_id == self._asked_about or not JOB_ID.fullmatch(job_id)

    def _ask(self, job_id: str) -> None:
        """If the controller does not answer, its last answer is kept."""
        now, done = time.time(), run_slurm("scontrol", "show", "job", job_id)
        if done and done.returncode == 0 and (job := parse_job(done.stdout, job_id, now)):
            self.last, self._is_forgotten = job, False
        elif done and "Invalid job id" in done.stderr:
            self._is_forgotten = True
