"""The run's folder: its name, and the lock that gives it one live writer."""

import fcntl
import hashlib
import json
import os
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from harness import run_names
from harness.errors import Refusal
from harness.jsonl.masking import mask
from harness.launch.options import Options

LOCK_NAME = ".lock"


def claim(options: Options, job_name: str | None) -> Path:
    """Make or continue the run's folder, and hold it until this process ends.

    A disk that cannot be written is no reason to stop: the first write to the log will say so.
    """
    stem = options.script if options.is_module else Path(options.script).resolve().stem
    folder = options.log_dir / (options.name or f"{stem}-{job_name or time.strftime(run_names.TIME_FORMAT)}")
    owner = {
        "v": 1,
        "command": hashlib.sha256(json.dumps(mask([options.script, *options.args])).encode()).hexdigest(),
        "requeues": os.environ.get("SLURM_RESTART_COUNT"),
        "task": os.environ.get("SLURM_ARRAY_TASK_ID"),
        "seed": options.seed,
    }
    with suppress(OSError):
        options.log_dir.mkdir(parents=True, exist_ok=True)
        if options.name:
            folder.mkdir(exist_ok=True)
            if not _lock(folder, owner):
                raise Refusal(f"a live job is writing {folder}. End it, or give this one another --name.")
            return folder
        for earlier in _same_job(folder, owner) if job_name else []:
            if _lock(earlier, owner):
                return earlier
        for fresh in run_names.numbered(folder):
            with suppress(FileExistsError):
                fresh.mkdir()
                _lock(fresh, owner)
                return fresh
    return folder


def _same_job(folder: Path, owner: dict[str, Any]) -> list[Path]:
    """A job may run a script many times, as in a sweep. Only the same command continues a run."""
    owners = {path: owner_of(path) for path in takewhile(Path.exists, run_names.numbered(folder))}
    same = [path for path, other in owners.items() if other.get("command") == owner["command"]]
    # After a requeue the command may have grown, by --resume for one.
    is_requeued = len(owners) == 1 and owners[folder].get("requeues") != owner["requeues"]
    return same or ([folder] if is_requeued and owners[folder] else [])


def owner_of(folder: Path) -> dict[str, Any]:
    """What the last job to write the run has left in its lock."""
    try:
        return dict(json.loads((folder / LOCK_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def is_live(folder: Path) -> bool:
    try:
        with (folder / LOCK_NAME).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _lock(folder: Path, owner: dict[str, Any]) -> bool:
    fd = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return False
    except OSError:
        pass  # Lustre mounted without `flock` has no locks, and training there must still work.
    with suppress(OSError):
        os.ftruncate(fd, 0)
        os.write(fd, json.dumps(owner).encode())
    return True
