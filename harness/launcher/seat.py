"""This launcher's seat in the job, from the options and from the variables of whatever started it."""

import os
import re
import socket
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from harness.errors import Refusal
from harness.options import Options
from harness.placement import LOOPBACK

Variables = Mapping[str, str]


@dataclass(frozen=True)
class Seat:
    # This launcher's number among the job's launchers, and among those of this host.
    index: int = 0
    size: int = 1
    local_index: int = 0
    local_size: int = 1
    outer: str | None = None
    # Where launcher 0 is. Without a port, one is derived from the key.
    host: str | None = None
    port: int | None = None
    # The same for all launchers of this job, and for no other job.
    key: str | None = None
    # Names the run where the outer launcher may start this same job again.
    job_name: str | None = None
    nproc: int = 1

    @property
    def one_host(self) -> bool:
        return self.local_size == self.size


def find(options: Options, env: Variables) -> Seat:
    """Launchers nest and the outer one's variables stay set, so the innermost is asked first."""
    try:
        seat = _from_rank_variables(env) or _from_mpi(env) or _from_srun(env)
    except (KeyError, ValueError) as error:
        raise Refusal(f"the launcher's variables are incomplete or malformed: {error}") from None
    if seat is None or (seat.size == 1 and (options.nnodes or 1) > 1):
        seat = _from_options(options, env)
    if not 0 <= seat.index < seat.size:
        raise Refusal(f"this process is number {seat.index} of {seat.size}, but they count from 0")
    if options.nnodes not in (None, seat.size) and seat.local_size == 1:
        raise Refusal(f"--nnodes says {options.nnodes}, but {seat.outer} started {seat.size}. Leave it out.")
    seat = replace(seat, nproc=_ranks_here(options, seat, env), job_name=_slurm_job(env) or seat.job_name)
    return _with_address(seat, options, env)


def _from_rank_variables(env: Variables) -> Seat | None:
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    local_index = int(env.get("LOCAL_RANK", 0))
    local_size = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1)
    if "LOCAL_RANK" not in env and env.get("SLURM_PROCID") == env["RANK"]:
        local_index = int(env.get("SLURM_LOCALID", 0))
    seat = Seat(rank, size, local_index, max(local_size, local_index + 1), outer="env")
    if "TORCHELASTIC_RUN_ID" in env:
        # The folder above attempt_N/RANK/error.json is this torchrun's own, through all its restarts.
        folder = Path(env.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent
        name = f"{zlib.crc32(os.fsencode(folder)):08x}" if folder.name else None
        # MASTER_PORT may be torchrun's own store, so it only tells jobs apart.
        key = f"torchrun {env['TORCHELASTIC_RUN_ID']} {env['MASTER_ADDR']}:{env['MASTER_PORT']}"
        return replace(seat, outer="torchrun", key=key, job_name=name)
    if "CROSS_RANK" in env:
        return replace(seat, outer="deepspeed")
    return replace(seat, outer="composer") if "NODE_RANK" in env and "PYTHONUNBUFFERED" in env else seat


def _from_mpi(env: Variables) -> Seat | None:
    if "OMPI_COMM_WORLD_RANK" in env:
        names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    elif "PMI_RANK" in env and "MPI_LOCALRANKID" in env:  # srun --mpi=pmi2 sets the first alone.
        names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    else:
        return None
    index, size, local_index, local_size = (int(env[name]) for name in names)
    key = env.get("PMIX_NAMESPACE")
    if key is None and local_size == size:
        key = str(_mpich_proxy(env))
    elif key is None and "SLURM_STEP_ID" in env:
        key = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    host = first_host(env["SLURM_JOB_NODELIST"]) if "SLURM_JOB_NODELIST" in env else None
    return Seat(index, size, local_index, local_size, "mpirun", host, key=key and f"mpirun {key}")


def _mpich_proxy(env: Variables) -> int:
    """MPICH shares no id, but one process holds the other end of every local rank's socket."""
    if "PMI_FD" not in env or not hasattr(socket, "SO_PEERCRED"):
        return os.getppid()
    try:
        with socket.socket(fileno=os.dup(int(env["PMI_FD"]))) as link:
            return int(struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    except OSError:
        return os.getppid()


def _from_srun(env: Variables) -> Seat | None:
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, but it is alone. So is a shell on a
    # terminal (srun --pty, salloc), whose fellow tasks run nothing.
    if "SLURM_STEP_NUM_TASKS" not in env or "SLURM_PTY_PORT" in env:
        return None
    tasks_per_node = [
        int(tasks)
        for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(times or 1))
    ]
    return Seat(
        index=int(env["SLURM_PROCID"]),
        size=int(env["SLURM_STEP_NUM_TASKS"]),
        local_index=int(env["SLURM_LOCALID"]),
        local_size=tasks_per_node[int(env["SLURM_NODEID"])],
        outer="srun",
        host=first_host(env["SLURM_STEP_NODELIST"]),
        key=f"srun {env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']} {env.get('SLURM_RESTART_COUNT', 0)}",
    )


def _from_options(options: Options, env: Variables) -> Seat:
    if (options.nnodes or 1) == 1:
        return Seat(index=options.node_rank or 0)
    if options.node_rank is None:
        way_out = "put srun in front of the command, or give" if "SLURM_JOB_ID" in env else "give"
        raise Refusal(f"--nnodes needs this command on each host: {way_out} each its --node-rank, from 0")
    return Seat(index=options.node_rank, size=options.nnodes or 1)


def _ranks_here(options: Options, seat: Seat, env: Variables) -> int:
    if seat.outer == "env" and "LOCAL_RANK" not in env and seat.local_size == 1:
        return options.nproc or 1  # Kubernetes operators number the nodes with RANK.
    gives_ranks = seat.outer not in (None, "srun", "mpirun") or seat.local_size > 1
    if gives_ranks and (options.nproc or 1) > 1:
        starter = "RANK is set, so a launcher" if seat.outer == "env" else seat.outer
        raise Refusal(
            f"{starter} already starts a process for each rank. Leave out --nproc, or start one on each node."
        )
    if gives_ranks or options.nproc:
        return options.nproc or 1
    import torch

    return max(torch.cuda.device_count(), 1)


def _with_address(seat: Seat, options: Options, env: Variables) -> Seat:
    host = LOOPBACK if seat.one_host else options.master_addr or env.get("MASTER_ADDR") or seat.host
    if host is None:
        raise Refusal("ranks on several hosts need the first one's name: give --master-addr or MASTER_ADDR")
    # With a key, an exported MASTER_PORT is passed over: it is often the same for all of a user's jobs.
    exported = env.get("MASTER_PORT", "")
    port = options.master_port or (int(exported) if seat.key is None and exported.isdecimal() else None)
    if seat.size > 1 and port is None and seat.key is None:
        raise Refusal(f"ranks on several hosts need a free port on {host}: give --master-port or MASTER_PORT")
    return replace(seat, host=LOOPBACK if host == "localhost" else host, port=port)


def _slurm_job(env: Variables) -> str | None:
    if "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env.get('SLURM_ARRAY_TASK_ID', 0)}"
    return env.get("SLURM_JOB_ID")


def first_host(nodelist: str) -> str:
    """`gpu[03-07,11],login` gives `gpu03`. A container has no scontrol to ask."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).split(",")[0]
