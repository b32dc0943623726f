"""Finds the logs of a Slurm job from its id alone, and says what a job that has not begun waits for."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from dmon.control.slurm import Job
from dmon.reading.follow import open_regular
from dmon.snapshot import Snapshot

# The harness says this as it starts, after whatever the batch script printed.
_HARNESS_FOLDER = re.compile(rb"harness: logging to (/[^\r\n]+)")
HEAD_BYTES = 64 << 10


def log_paths(job: Job) -> tuple[Path, ...]:
    """Those that exist by now: its output files, and the folders in which the harness may have logged it."""
    folders = [job.work_dir / "logs"] if job.work_dir else []
    for output in job.outputs:
        with contextlib.suppress(OSError), os.fdopen(open_regular(output), "rb") as file:
            folders += [Path(os.fsdecode(found)) for found in _HARNESS_FOLDER.findall(file.read(HEAD_BYTES))]
    return tuple(path for path in dict.fromkeys([*job.outputs, *folders]) if os.access(path, os.R_OK))


def job_news(job: Job) -> str:
    if job.queued:
        return f"Job {job.id} is queued{' again' * bool(job.restarts)}: {job.reason or 'no reason given'}."
    return f"Slurm says that job {job.id} is {job.state}{f' ({job.reason})' if job.reason else ''}."


def as_queued(run: Snapshot, job: Job) -> Snapshot:
    """How its last attempt ended stays among the run's events."""
    return replace(run, state="queued", remark=job_news(job), diagnosis=None, eta_s=None)
