"""Parses what `scontrol show job` prints."""

import re
from pathlib import Path

from dmon.slurm.jobs import SlurmJob, exit_status, seconds, with_outputs, with_true_times

_IDS = re.compile(r"JobId=(?P<number>\d+) (?:ArrayJobId=(?P<array>\d+) ArrayTaskId=(?P<tasks>\S+))?")


def parse_job(text: str, job_id: str, now: float) -> SlurmJob | None:
    """An array's own id lists all its tasks, and is also the number of one of them."""
    jobs = parse_jobs(text, now)
    return next((job for job in jobs if job.number == job_id), jobs[0] if jobs else None)


def parse_jobs(text: str, now: float) -> list[SlurmJob]:
    """The records that `scontrol show job` prints."""
    return list(filter(None, (_parse_record(each, now) for each in re.split(r"\n\s*\n(?=JobId=)", text))))


def _parse_record(record: str, now: float) -> SlurmJob | None:
    # The first line holds the job's name, which can be anything.
    first_line, _, rest = record.partition("\n")

    def field(name: str, pattern: str = r"\S+") -> str | None:
        found = re.search(rf"(?:^|\s){name}=({pattern})", rest)
        return found[1] if found and found[1] not in ("None", "(null)") else None

    def number(name: str, pattern: str = r"\d+(?!\S)") -> int | None:
        digits = re.search(r"\d+(?=\)?$)", field(name, pattern) or "")
        return int(digits[0]) if digits else None

    if (state := field("JobState")) is None or (ids := _IDS.match(record)) is None:
        return None
    limit, used = seconds(field("TimeLimit")), seconds(field("RunTime"))
    deadline = now + limit - used if state == "RUNNING" and limit is not None and used is not None else None
    work_dir, tasks = field("WorkDir", ".+"), ids["tasks"]
    exit_code, signal = exit_status(field("ExitCode"))
    job = SlurmJob(
        id=f"{ids['array']}_{tasks if tasks.isdecimal() else f'[{tasks}]'}" if tasks else ids["number"],
        number=ids["number"],
        asked=now,
        state=state,
        source="scontrol",
        name=first_line.partition("JobName=")[2],
        reason=field("Reason"),
        user_id=number("UserId", r"\S*\(\d+\)"),
        user=field("UserId", r"[^\s(]+"),
        submitted=number("SubmitTime"),
        started=number("StartTime"),
        ended=number("EndTime"),
        deadline=deadline,
        restarts=number("Restarts") or 0,
        nodes=field("NodeList"),
        work_dir=Path(work_dir) if work_dir else None,
        is_batch=field("BatchFlag") != "0",
        submit_line=f"sbatch {command}" if (command := field("Command", ".+")) else None,
        exit_code=exit_code,
        signal=signal,
    )
    given = [path for name in ("StdOut", "StdErr") if (path := field(name, ".+"))]
    return with_outputs(with_true_times(job), given, field("BatchHost"), field("SLUID"))
