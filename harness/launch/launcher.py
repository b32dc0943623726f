"""Numbers the ranks, starts them, and restarts them after a failure.

torch's elastic agent is not used: it dies of SIGUSR1, gives ranks a fixed time to end, and does not tell
the ranks that it killed from the one that failed.
"""

import os
import socket
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from dmon.probes import host
from harness.errors import notify
from harness.follow_settings import Settings
from harness.jsonl import last_record
from harness.jsonl.writer import FORMAT_VERSION, LogWriter
from harness.launch import environment, option_checks, run_folder
from harness.launch.attempt import AttemptEnd, AttemptSupervisor
from harness.launch.group import POLL_S, Interrupted, LauncherGroup
from harness.launch.options import Options
from harness.launch.rank_process import RankChild
from harness.rank_config import RankConfig
from harness.rank_info import RankInfo
from harness.store import LOOPBACK


class Launcher:
    """Runs one attempt after another on this node, and writes the node's log."""

    def __init__(self, options: Options, group: LauncherGroup) -> None:
        env = self._env = group.env
        self._options, self._group = options, group
        self._rank_counts = group.all_gather("joined", env.nproc)
        self._run_dir = Path(group.broadcast("folder", partial(run_folder.claim, options, env.job_name)))
        self._log = LogWriter()
        self._attempt_number = -1
        self._master_socket = socket.socket()
        self._disk_error: str | None = None
        self._has_warned = False

    def run(self) -> int:
        """Run the job to its end, and give its exit code."""
        self._open_log()
        self._warn_of_hidden_gpus()
        self._warn_of_options()
        try:
            restarts, limit = 0, self._options.max_restarts
            while (end := self._run_attempt(restarts)).may_restart and restarts < limit:
                restarts += 1
                self._log.write_now("restart", attempt=self._attempt_number + 1)
                if self._group.is_first:
                    notify(f"{end.reason}; restart {restarts} of {limit}")
            if self._group.is_first and end.reason and not end.is_plain_exit:
                notify(f"{end.reason}; see: dmon status {self._run_dir}")
            return end.code
        finally:
            self._log.close()
            self._warn_of_disk()

    def _open_log(self) -> None:
        name, pid = socket.gethostname(), os.getpid()
        # A file has one writer, and several launchers may share a host.
        suffix = "" if self._group.is_among_first(f"host/{name}") else f"-{self._env.index}"
        self._log.open(
            self._run_dir / f"node-{name}{suffix}.jsonl",
            self._on_disk_error,
            "launch",
            v=FORMAT_VERSION,
            host=name,
            pid=pid,
            pid_started=host.started_at(pid),
            job_id=os.environ.get("SLURM_JOB_ID"),
            max_restarts=self._options.max_restarts,
        )
        if self._group.is_first:
            notify(f"logging to {self._run_dir}")  # dmon finds a Slurm job's run by this line.

    def _run_attempt(self, restarts: int) -> AttemptEnd:
        group = self._group
        group.barrier(f"start/{restarts}")
        number, last_step, master_port, store_port = group.broadcast(f"plan/{restarts}", self._plan)
        if group.signals:
            raise Interrupted(group.signals[0])
        self._attempt_number = number
        ranks, command, shared = [], [self._options.script, *self._options.args], self._options.for_ranks()
        store_address = None if store_port is None else (group.host, store_port)
        for rank in self._ranks():
            config = RankConfig(rank, str(self._run_dir), number, last_step, store_address, **shared)
            variables = self._variables(rank, master_port, restarts)
            # Where it is this host's only rank, the script may start others itself.
            if rank.local_world_size == 1:
                settings = self._settings_for_children(config)
                config, variables = replace(config, handover=settings.scratch), settings.added_to(variables)
            ranks.append(RankChild(config, command, variables, self._on_disk_error))
        attempt = AttemptSupervisor(number, ranks, group, self._options, self._log)
        try:
            with group.signals.all_caught():
                while (end := attempt.poll()) is None:
                    self._warn_of_disk()
                    time.sleep(POLL_S)
        finally:
            attempt.shutdown.kill()
        return end

    def _settings_for_children(self, config: RankConfig) -> Settings:
        """A child that trains apart from the script's ranks gets a run of its own, named after this one."""
        run_dir = self._run_dir
        settings = Settings(str(run_dir.parent), run_dir.name, "child", os.urandom(6).hex())
        settings = replace(settings, stop_on_nan=config.stop_on_nan)
        return replace(settings, harness_run=str(run_dir), attempt=config.attempt, last_step=config.last_step)

    def _plan(self) -> tuple[int, int, int, int | None]:
        """On the first launcher: the attempt's number, the last step logged, and two ports for the ranks."""
        # Bound but not listening: no other job is given this port, and rank 0 can still take it.
        self._master_socket.close()
        self._master_socket = socket.socket()
        self._master_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._master_socket.bind((LOOPBACK if self._group.host == LOOPBACK else "", 0))
        logged = last_record.last_field(self._run_dir / "rank0.jsonl", "start", "attempt", -1)
        number = max(logged, self._attempt_number) + 1
        master_port = self._master_socket.getsockname()[1]
        return number, last_record.last_step(self._run_dir), master_port, self._group.serve_ranks()

    def _ranks(self) -> list[RankInfo]:
        env, first = self._env, sum(self._rank_counts[: self._env.index])
        # srun and mpirun export no RANK themselves.
        launcher = None if env.is_lone and env.outer in (None, "srun", "mpirun") else env.outer or "harness"
        size, here = sum(self._rank_counts), env.local_size * env.nproc
        return [RankInfo(first + i, size, env.local_index + i, here, launcher) for i in range(env.nproc)]

    def _variables(self, rank: RankInfo, master_port: int, restarts: int) -> dict[str, str]:
        """torchrun's. A lone rank gets none, since scripts take RANK as the sign to go distributed."""
        if rank.launcher is None:
            return dict(os.environ)
        defaults: dict[str, object] = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
        defaults["GROUP_RANK"] = rank.rank // rank.local_world_size
        if rank.launcher == "harness" or self._env.nproc > 1:
            # Tells Lightning and others that the ranks exist, and that Slurm's task numbers are not theirs.
            defaults["TORCHELASTIC_RUN_ID"] = self._run_dir.name
        if rank.world_size > 1 and not self._options.observe:
            # Or a vocabulary from `list(set(text))` would number its words differently on each rank.
            defaults["PYTHONHASHSEED"] = 0
        if rank.local_world_size > 1:
            defaults["OMP_NUM_THREADS"] = 1
        if self._group.host == LOOPBACK and sys.platform == "linux":
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        fixed = {
            "RANK": rank.rank,
            "WORLD_SIZE": rank.world_size,
            "LOCAL_RANK": rank.local_rank,
            "LOCAL_WORLD_SIZE": rank.local_world_size,
            "MASTER_ADDR": self._group.host,
            "MASTER_PORT": master_port,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        if self._options.max_restarts or rank.launcher != "torchrun":
            fixed["TORCHELASTIC_RESTART_COUNT"] = restarts
        return {name: str(value) for name, value in {**defaults, **os.environ, **fixed}.items()}

    def _warn_of_options(self) -> None:
        if self._group.is_first:
            for remark in option_checks.remarks(self._options, self._env, sum(self._rank_counts)):
                notify(remark)
        elif self._options.name not in (None, self._run_dir.name) and self._group.is_among_first("name"):
            notify(f"--name {self._options.name} is not used: a job has one run, which its first rank names")

    def _warn_of_hidden_gpus(self) -> None:
        if environment.hides_gpus(self._env, os.environ) and self._group.is_among_first("hidden GPUs"):
            notify(
                "warning: --gpus-per-task hides the other tasks' GPUs, and where Slurm confines devices NCCL "
                "cannot connect to them. If it fails, ask for --gpus-per-node instead, or give srun "
                "--gpu-bind=none."
            )

    def _on_disk_error(self, reason: str) -> None:
        self._disk_error = self._disk_error or reason

    def _warn_of_disk(self) -> None:
        if self._disk_error and not self._has_warned:
            self._has_warned = True
            if self._group.is_among_first("disk"):
                notify(f"warning: cannot write {self._disk_error}. Training goes on, with gaps in its log.")
