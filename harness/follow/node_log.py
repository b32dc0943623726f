"""Opens the launcher's file of a process that is no rank."""

import os
import socket
from pathlib import Path

from harness.jsonl.writer import FORMAT_VERSION, LogWriter


def path_of(run_dir: Path, writer: str) -> Path:
    return run_dir / f"node-{socket.gethostname()}-{writer}.jsonl"


def open_at(path: Path, began: float) -> LogWriter:
    """Its `launch` record has the time `began`, since one that follows the ranks' would mean a new job."""
    log = LogWriter()
    own = {"host": socket.gethostname(), "pid": os.getpid(), "job_id": os.environ.get("SLURM_JOB_ID")}
    # The ranks say so if the log cannot be written.
    log.open(path, lambda reason: None, "launch", time=began, v=FORMAT_VERSION, **own)
    return log
