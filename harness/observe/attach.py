"""`harness.attach`: observes the calling process, with no launcher."""

import fcntl
import gc
import hashlib
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from harness import rank_env, run_names
from harness.collectives import open_group
from harness.errors import notify
from harness.jsonl.last_record import last_step
from harness.jsonl.writer import LogWriter
from harness.observe import recorder as recorders
from harness.observe.heartbeat import HeartbeatProbe
from harness.observe.process_exit import ExitProbe
from harness.observe.recorder import Recorder
from harness.patching import Function, around, probe
from harness.rank_info import RankInfo

# A job's ranks start within this time of each other, so an older folder is an earlier job's.
JOIN_S = 600.0


def attach(log_dir: str | os.PathLike[str] | None = None, name: str | None = None) -> None:
    """Log this process's steps, heartbeats and end to `log_dir/name/`, and change nothing in its training.

    `log_dir` defaults to DMON_LOG_DIR or `logs`, and `name` to DMON_RUN or one that all ranks derive equally.
    The same name continues a run. In a process that is observed already, the call does nothing.
    """
    name = name or os.environ.get("DMON_RUN")
    if name and not run_names.is_valid(name):
        raise ValueError(f"{name!r} cannot name a folder; log_dir= takes the path")
    if recorders.current is None:
        recorders.current = Recorder(sys.argv, LogWriter())
        # Absolute, because the script may change its working directory.
        folder = Path(log_dir or os.environ.get("DMON_LOG_DIR") or "logs").expanduser().absolute()
        Attachment(recorders.current, folder, name)


class Attachment:
    """Starts the log once the rank is known, which under `mp.spawn` is only when the process group opens."""

    def __init__(self, recorder: Recorder, log_dir: Path, name: str | None) -> None:
        self._recorder, self._log_dir, self._name = recorder, log_dir, name
        self._has_tried = self._is_logging = False
        self._loop: Any = None
        warn = cache(lambda: notify(f"warning: cannot write to {recorder.path.parent}, so the log has gaps."))
        self._warn_of_disk = lambda reason: warn()
        # Spawn imports the script again in every child, the workers of pools and loaders included.
        self._may_be_worker = getattr(multiprocessing.current_process(), "_inheriting", False)
        self._exit = ExitProbe(self._end)
        self._begin()

    def _begin(self) -> None:
        self._recorder.ensure_started = self._ensure_started
        self._exit.install()
        self._install()
        is_child = self._may_be_worker or multiprocessing.parent_process() is not None
        # A child inherits these variables, and without LOCAL_RANK the other two may count nodes.
        if open_group() or (not is_child and {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys()):
            self._ensure_started()

    @probe("step")
    def _install(self) -> None:
        """Uses torch's private `_update_default_pg`, which every `init_process_group` reaches."""
        import torch

        if torch.__version__ < "2.6":
            notify(f"warning: torch {torch.__version__} is older than 2.6, so no steps are logged.")
            return
        from harness.observe.loop import TrainingLoop

        self._loop = TrainingLoop(self._recorder, ranks_per_batch=None, find_total=True)
        self._loop.has_optimizer = any(issubclass(type(o), torch.optim.Optimizer) for o in gc.get_objects())
        self._loop.install()
        if torch.distributed.is_available():
            around(torch.distributed.distributed_c10d, "_update_default_pg")(self._update_default_pg)

    def _update_default_pg(self, original: Function, group: Any) -> None:
        original(group)
        if group is not None:
            self._ensure_started()

    def _ensure_started(self) -> None:
        if not self._recorder.progress.steps_this_attempt:
            self._exit.watch_callers()
        if not self._has_tried:
            self._has_tried = True
            self._is_logging = bool(self._start())
            if not self._is_logging:
                self._recorder.log.discard()

    @probe("log")
    def _start(self) -> bool:
        rank = self._find_rank()
        file = f"rank{rank.rank}.jsonl"
        try:
            run_dir = self._find_folder(rank)
        except OSError as error:
            notify(f"warning: cannot write to {self._log_dir} ({error.strerror}), so this run is not logged.")
            return False
        # The ranks of a group step together, so none has logged a step yet. Others may have.
        step = last_step(run_dir) if open_group() else last_step(run_dir, file)
        if not _lock(run_dir / f".rank{rank.rank}.lock"):
            notify(f"warning: a live process writes {run_dir / file}, so this one is not logged.")
            return False
        self._open_log(rank, run_dir, step)
        return True

    def _find_rank(self) -> RankInfo:
        rank, group = rank_env.detect(os.environ) or RankInfo(), open_group()
        return replace(rank, rank=group[0], world_size=group[1]) if group else rank

    def _find_folder(self, rank: RankInfo) -> Path:
        run_dir = self._log_dir / self._name if self._name else _default_folder(self._log_dir, rank)
        run_dir.mkdir(parents=True, exist_ok=True)
        return run_dir

    def _open_log(self, rank: RankInfo, run_dir: Path, step: int) -> None:
        self._recorder.start(rank, run_dir, step, self._warn_of_disk, launcher=rank.launcher)
        HeartbeatProbe(self._recorder)
        if rank.rank == 0:
            notify(f"logging to {run_dir}")

    def _end(self, status: str, code: int | None, signal: str | None, error: BaseException | None) -> None:
        """A process that never trained is logged too, unless it may be the ranks' parent or a worker."""
        is_parent = "multiprocessing.popen_fork" in sys.modules and not multiprocessing.parent_process()
        if not (is_parent or self._may_be_worker) or (self._loop and self._loop.loaders.current):
            self._ensure_started()
        if self._is_logging:
            self._recorder.end(status, code, signal, error)


def _default_folder(log_dir: Path, rank: RankInfo) -> Path:
    """The latest folder of this job's name if it still lacks this rank's file, or else the next one."""
    is_restart = any(os.getenv(f"{by}_RESTART_COUNT", "0") != "0" for by in ("TORCHELASTIC", "SLURM"))
    script = Path(sys.argv[0]).stem.strip("-") or "python"
    unique = _job_hash(rank) if rank.world_size > 1 else time.strftime(run_names.TIME_FORMAT)
    folders = run_names.numbered(log_dir / f"{script}-{rank_env.slurm_job(os.environ) or unique}")
    latest = next(folders)
    while True:
        following = next(folders)
        if not following.exists():
            latest.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                if is_restart or time.time() - latest.stat().st_mtime < JOIN_S:
                    (latest / f"rank{rank.rank}.jsonl").touch(exist_ok=is_restart)
                    return latest
        latest = following


def _job_hash(rank: RankInfo) -> str:
    """Equal on all ranks of a job, and different for jobs that run at the same time."""
    names = ("TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "MASTER_ADDR", "MASTER_PORT")
    run_id, *others = (os.environ.get(name) for name in names)
    parent = multiprocessing.parent_process()
    key = run_id if run_id not in (None, "none") else others if any(others) else parent and parent.pid
    if rank.local_world_size == rank.world_size:
        key = rank_env.torchrun_agent(os.environ) or key  # A restart may change MASTER_PORT.
    return hashlib.sha256(repr(key).encode()).hexdigest()[:6]


def _lock(path: Path) -> bool:
    """False if another process holds it. A POSIX lock, since forked workers do not inherit one."""
    try:
        fcntl.lockf(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Lustre mounted without `flock` has no locks, and logging there must still work.
        return not isinstance(error, BlockingIOError)
    return True
