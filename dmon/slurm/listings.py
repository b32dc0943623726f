"""Lists jobs with one call of `squeue` or of `sacct`."""

import os
import pwd
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path

from dmon.slurm import commands, jobs
from dmon.slurm.jobs import FailedStep, SlurmJob, exit_status, seconds, with_outputs, with_true_times

# A name or a path may hold a bar, a space or a newline, so ASCII's unit separator ends each field.
_SEPARATOR = "\x1f"
_ID = r"\d{1,10}(?:_\d{1,10}|_\[[^\]\s]*\]?|\+\d{1,4})?(?:\.[\w+-]+)?"
_NO_VALUE = ("", "N/A", "n/a", "None", "NONE", "(null)", "Unknown", "None assigned")
# JobArrayID is the id that squeue shows by default, and JobID the job's own number. The name comes last.
_QUEUE_FIELDS = (
    *("JobArrayID", "JobID", "State", "Reason", "SubmitTime", "StartTime", "EndTime", "TimeLeft"),
    *(
        "RestartCnt",
        "BatchFlag",
        "BatchHost",
        "NodeList",
        "exit_code",
        "WorkDir",
        "STDOUT",
        "STDERR",
        "Command",
        "Name",
    ),
)
# Each with the release that brought it, since sacct refuses a field that it does not know.
_ACCOUNT_FIELDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("JobID", "JobIDRaw", "State", "ExitCode", "Submit", "Start", "End"), ()),
    **dict.fromkeys(("User", "NodeList", "WorkDir"), ()),
    "SubmitLine": (21, 8),
    "StdOut": (24, 5),
    "StdErr": (24, 5),
    "JobName": (),
}
# The accounting shows Slurm's error number for an output file that cannot be opened as this signal.
_CANNOT_OPEN_OUTPUT = 53


class NoAnswer(Exception):
    """A command of Slurm's is missing, failed or took too long. The message is a sentence that says which."""


def queue() -> list[SlurmJob]:
    """This user's jobs that the controller knows, which it does for some minutes after their end."""
    now, layout = time.time(), ",".join(f"{name}:{_SEPARATOR}" for name in _QUEUE_FIELDS)
    text = _ask("squeue", "--noheader", "--all", "--states=all", f"--user={_user()}", f"--Format={layout}")
    return [_queued_job(record, now) for record in _records(text, _QUEUE_FIELDS)]


def recent(days: float) -> list[SlurmJob]:
    """This user's jobs of the last days, as the accounting has them."""
    since = datetime.fromtimestamp(max(time.time() - days * 86_400, 86_400))
    return _accounted(f"--user={_user()}", f"--starttime={since:%Y-%m-%dT%H:%M:%S}")


def accounted(job_id: str) -> list[SlurmJob]:
    """One job, or all the tasks of an array."""
    return _accounted(f"--jobs={job_id}")


def _accounted(*selection: str) -> list[SlurmJob]:
    now, fields = (
        time.time(),
        [name for name, since in _ACCOUNT_FIELDS.items() if commands.release() >= since],
    )
    layout = ("--noheader", "--parsable", f"--delimiter={_SEPARATOR}", f"--format={','.join(fields)}")
    found: dict[str, SlurmJob] = {}
    # Each start of a requeued job is a record, the earliest first, and its steps follow it.
    for record in _records(_ask("sacct", *layout, "--duplicates", *selection), fields):
        job_id, is_step, _ = record["JobID"].partition(".")
        before = found.get(job_id)
        if not is_step:
            job = _accounted_job(record, now)
            # An id is also used again once the counter has wrapped, but then the job has another name.
            is_again = before and (before.name, before.work_dir) == (job.name, job.work_dir)
            found[job_id] = replace(job, restarts=before.restarts + 1) if before and is_again else job
        elif before and record.get("State") in jobs.STEP_FAILURES:
            step = FailedStep(record["JobID"], record["State"], record.get("NodeList"))
            found[job_id] = replace(before, failed_step=step)
    return list(found.values())


def _queued_job(record: dict[str, str], now: float) -> SlurmJob:
    left = seconds(record.get("TimeLeft"))
    job = _job(record, record["JobArrayID"], record.get("JobID"), now, "squeue")
    exit_code, signal = exit_status(record.get("exit_code"))
    job = replace(
        job,
        name=record.get("Name", ""),
        reason=record.get("Reason"),
        submitted=_time(record.get("SubmitTime")),
        started=_time(record.get("StartTime")),
        ended=_time(record.get("EndTime")),
        deadline=now + left if job.state == "RUNNING" and left is not None else None,
        restarts=int(restarts) if (restarts := record.get("RestartCnt", "")).isdecimal() else 0,
        is_batch=record.get("BatchFlag") != "0",
        submit_line=f"sbatch {record['Command']}" if "Command" in record else None,
        exit_code=exit_code,
        signal=signal,
    )
    given = [record[name] for name in ("STDOUT", "STDERR") if name in record and job.is_batch]
    job = with_outputs(with_true_times(job), given, record.get("BatchHost"))
    # For a task without --output, squeue names the file that a job outside an array would have.
    if job.array and job.output_path("slurm-%j.out") in job.outputs:
        return replace(job, outputs=(job.default_output, *job.outputs))
    return job


def _accounted_job(record: dict[str, str], now: float) -> SlurmJob:
    exit_code, signal = exit_status(record.get("ExitCode"))
    cancelled = re.fullmatch(r"CANCELLED by (\d{1,10})", record.get("State", ""))
    line = record.get("SubmitLine")
    job = replace(
        _job(record, record["JobID"], record.get("JobIDRaw"), now, "sacct"),
        name=record.get("JobName", ""),
        submitted=_time(record.get("Submit")),
        started=_time(record.get("Start")),
        ended=_time(record.get("End")),
        is_batch=not re.match(r"(?:\S*/)?(?:srun|salloc)\b", line or ""),
        exit_code=exit_code,
        signal=signal,
        reason="JobLaunchFailure" if signal == _CANNOT_OPEN_OUTPUT else None,
        submit_line=line,
        cancelled_by=int(cancelled[1]) if cancelled else None,
    )
    given = [record[name] for name in ("StdOut", "StdErr") if name in record]
    return with_outputs(with_true_times(job), given)


def _job(record: dict[str, str], job_id: str, number: str | None, now: float, source: str) -> SlurmJob:
    """With what both commands call by the same name."""
    return SlurmJob(
        id=job_id,
        number=number if number and number.isdecimal() else re.split(r"\D", job_id)[0],
        asked=now,
        state=record.get("State", "UNKNOWN").split()[0].rstrip("+"),
        source=source,
        user=record.get("User") or _user(),
        nodes=record.get("NodeList"),
        work_dir=Path(record["WorkDir"]) if "WorkDir" in record else None,
    )


def _records(text: str, fields: Sequence[str]) -> Iterator[dict[str, str]]:
    """Each without the fields that have no value."""
    # A site's wrapper around the command may keep Slurm's usual separator.
    separator = _SEPARATOR if _SEPARATOR in text else "|"
    for record in re.split(rf"(?m)^(?={_ID} *{re.escape(separator)})", text)[1:]:
        values = record.rstrip("\n").removesuffix(separator).split(separator, len(fields) - 1)
        pairs = zip(fields, (value.strip(" ") for value in values), strict=False)
        yield {name: value for name, value in pairs if value not in _NO_VALUE}


def _time(text: str | None) -> float | None:
    with suppress(ValueError, OverflowError):
        return (
            text and (float(text) if text.isdecimal() else datetime.fromisoformat(text).timestamp())
        ) or None
    return None


def _ask(*command: str) -> str:
    if (done := commands.run_slurm(*command)) is None:
        why = (
            f"gave no answer in {commands.TIMEOUT_S:g} s" if shutil.which(command[0]) else "is not installed"
        )
        raise NoAnswer(f"{command[0]} {why}.")
    if done.returncode:
        why = next(iter(done.stderr.strip().splitlines()), f"exit code {done.returncode}")
        raise NoAnswer(f"{command[0]} failed: {why.removeprefix(f'{command[0]}: ').rstrip('.')}.")
    return done.stdout


@cache
def _user() -> str:
    """In a container, the user's id may have no name."""
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())
