"""Finds the logs of a Slurm job."""

import contextlib
import os
import re
from pathlib import Path

from dmon.follow import open_regular
from dmon.slurm.jobs import SlurmJob

# The harness prints this as it starts, after the batch script's lines. It is a fixed part of its output.
_HARNESS_FOLDER = re.compile(rb"harness: logging to (/[^\r\n]+)")
HEAD_BYTES = 1 << 20


def log_paths(job: SlurmJob) -> tuple[Path, ...]:
    """Those that exist by now: its output files, and the folders in which the harness may have logged it."""
    usual = [job.work_dir / "logs"] if job.work_dir else []
    return readable([*readable_outputs(job), *usual, *announced_folders(job)])


def readable(paths: list[Path]) -> tuple[Path, ...]:
    return tuple(path for path in dict.fromkeys(paths) if os.access(path, os.R_OK))


def readable_outputs(job: SlurmJob) -> list[Path]:
    """An interactive job has none, and a batch job's may be /dev/null."""
    return [path for path in readable(list(job.outputs)) if path.is_file()]


def announced_folders(job: SlurmJob) -> list[Path]:
    folders = []
    for output in readable_outputs(job):
        with contextlib.suppress(OSError), os.fdopen(open_regular(output), "rb") as file:
            folders += [Path(os.fsdecode(found)) for found in _HARNESS_FOLDER.findall(file.read(HEAD_BYTES))]
    return folders
