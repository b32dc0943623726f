"""Brings the ranks of one job into one run's folder, and gives each further job of a command another."""

import hashlib
import os
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from urllib.parse import urlparse

from harness import rank_env, run_names
from harness.follow_settings import Settings
from harness.rank_info import RankInfo

# How long the first rank may take to choose the folder, over a slow file server.
CHOICE_TIMEOUT_S = 60.0
# A job that has written nothing since this long before a process began is not that process's job.
OVERLAP_S = 5.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def expected(settings: Settings) -> Path:
    """The folder that a process which is no rank yet will most likely log to."""
    if settings.name:
        return Path(settings.log_dir, settings.name)
    started = settings.marked_runs("started")
    return started[-1] if started else _requeued(settings) or next(filter(_is_free, _numbered(settings)))


def join(settings: Settings, rank: RankInfo, url: str | None, age_s: float) -> Path:
    """The first of a job's ranks chooses the folder, and the others read its choice.

    They meet in a hidden folder named after their rendezvous, which the last of them removes. The process
    group is not used, since a rank that is not observed would leave the others waiting.
    """
    log_dir = Path(settings.log_dir)
    log_dir.mkdir(parents=True, exist_ok=True)
    if settings.name or rank.world_size == 1:
        folder = claim_next(settings)
    else:
        key = hashlib.sha256(repr([rank.world_size, _job_of(rank, url)]).encode()).hexdigest()[:12]
        meetings = (log_dir / f".joining-{key}-{number}" for number in count())
        folder = next(filter(None, (_meet(settings, meeting, rank, age_s) for meeting in meetings)))
    if agent := rank_env.torchrun_agent(os.environ):
        (folder / f".torchrun-{agent}-{_script()}").touch()
    return folder


def _meet(settings: Settings, meeting: Path, rank: RankInfo, age_s: float) -> Path | None:
    """None if the meeting is that of another job, which had the same rendezvous."""
    choice, own = meeting / "folder", meeting / str(rank.rank)
    try:
        meeting.mkdir()
    except FileExistsError:
        if (folder := _read_choice(choice, age_s)) is None:
            return None
    else:
        folder = claim_next(settings)
        choice.write_bytes(os.fsencode(folder.name) + b"/")
    try:
        own.touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        return None
    with suppress(FileNotFoundError):
        if len(list(meeting.iterdir())) > rank.world_size:
            shutil.rmtree(meeting, ignore_errors=True)
    return folder


def _read_choice(choice: Path, age_s: float) -> Path | None:
    deadline, meeting = time.monotonic() + CHOICE_TIMEOUT_S, choice.parent
    while meeting.exists() and time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            # Listing the folder has NFS forget that the file was missing.
            if choice in meeting.iterdir() and (name := choice.read_bytes()).endswith(b"/"):
                folder = meeting.with_name(os.fsdecode(name[:-1]))
                return folder if _has_written(choice, folder, age_s + OVERLAP_S) else None
        time.sleep(0.02)
    return None


def _has_written(choice: Path, folder: Path, within_s: float) -> bool:
    """By the file server's clock, which may differ from this host's."""
    os.utime(choice.parent)
    since = _written(choice.parent) - within_s
    return any(_written(path) > since for path in chain([choice], folder.glob("rank*.jsonl")))


def _written(path: Path) -> float:
    """Opened, since NFS may answer `stat` from its cache."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.fstat(fd).st_mtime
    finally:
        os.close(fd)


def _job_of(rank: RankInfo, url: str | None) -> object:
    """Equal on all ranks of a job, also on one that fails before its rendezvous."""
    env = os.environ
    step = "SLURM_STEP_ID" in env and (env.get("SLURM_JOB_ID"), env["SLURM_STEP_ID"])
    if env.get("OMPI_COMM_WORLD_SIZE") == str(rank.world_size):
        return env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid")
    is_on_one_host = str(rank.world_size) in (env.get("LOCAL_WORLD_SIZE"), env.get("LOCAL_SIZE"))
    if env.get("SLURM_STEP_NUM_TASKS") == str(rank.world_size) and not is_on_one_host:
        return step
    parts = urlparse(url or "env://")
    host, port = parts.hostname or env.get("MASTER_ADDR"), parts.port or env.get("MASTER_PORT")
    if parts.scheme == "file":
        return parts.path
    # Such an address is the same for jobs on different hosts.
    is_local = host is None or (host in _LOOPBACK and "LOCAL_WORLD_SIZE" not in env)
    place = socket.gethostname() if is_on_one_host else (step or socket.gethostname()) if is_local else host
    return place, str(port)


def claim_next(settings: Settings) -> Path:
    Path(settings.log_dir).mkdir(parents=True, exist_ok=True)
    if settings.name:
        folder = Path(settings.log_dir, settings.name)
        folder.mkdir(exist_ok=True)
        return folder
    if agent := rank_env.torchrun_agent(os.environ):
        # torchrun has started its ranks again.
        for folder in reversed(settings.marked_runs("started")):
            if (folder / f".torchrun-{agent}-{_script()}").exists():
                return folder
    if (requeued := _requeued(settings)) and _claim(requeued):
        return requeued
    return next(folder for folder in _numbered(settings) if _is_free(folder) and _claim(folder))


def _script() -> str:
    """One torchrun may start a shell script, in which several scripts train in turn."""
    return Path(sys.argv[0]).stem


def _requeued(settings: Settings) -> Path | None:
    """The run that a requeued Slurm job continues. Of several, nothing tells which one this is."""
    folders = _numbered(settings)
    first, second = next(folders), next(folders)
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return first if is_requeued and not second.exists() and not _claim_file(first).exists() else None


def _numbered(settings: Settings) -> Iterator[Path]:
    job = None if settings.harness_run else rank_env.slurm_job(os.environ)
    return run_names.numbered(Path(settings.log_dir, f"{settings.stem}-{job or settings.suffix}"))


def _is_free(folder: Path) -> bool:
    return not any(folder.glob(".claimed-*")) and not any(folder.glob("rank*.jsonl"))


def _claim_file(folder: Path) -> Path:
    return folder / f".claimed-{os.environ.get('SLURM_RESTART_COUNT', 0)}"


def _claim(folder: Path) -> bool:
    folder.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        _claim_file(folder).touch(exist_ok=False)
        return True
    return False
