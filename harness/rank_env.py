"""Reads a process's rank from the environment variables of whatever started it."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from harness.rank_info import RankInfo

Variables = Mapping[str, str]


def detect(env: Variables) -> RankInfo | None:
    """Launchers nest and the outer one's variables stay set, so the innermost is asked first.

    Raises KeyError or ValueError if the variables are incomplete or malformed.
    """
    return _from_rank_variables(env) or _from_mpi(env) or _from_srun(env)


def slurm_job(env: Variables) -> str | None:
    if "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env.get('SLURM_ARRAY_TASK_ID', 0)}"
    return env.get("SLURM_JOB_ID")


def torchrun_agent(env: Variables) -> str | None:
    """Names this node's torchrun through all its restarts, by the folder above attempt_N/RANK/error.json."""
    folder = Path(env.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent
    return f"{zlib.crc32(bytes(folder)):08x}" if folder.name else None


def _from_rank_variables(env: Variables) -> RankInfo | None:
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    local_rank = int(env.get("LOCAL_RANK", 0))
    if "LOCAL_RANK" not in env and env.get("SLURM_PROCID") == env["RANK"]:
        local_rank = int(env.get("SLURM_LOCALID", 0))
    local_size = max(int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1), local_rank + 1)
    if "TORCHELASTIC_RUN_ID" in env:
        launcher = "torchrun"
    elif "CROSS_RANK" in env:
        launcher = "deepspeed"
    else:
        launcher = "composer" if {"NODE_RANK", "LOCAL_RANK", "PYTHONUNBUFFERED"} <= env.keys() else "env"
    return RankInfo(int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, local_size, launcher)


def _from_mpi(env: Variables) -> RankInfo | None:
    if "OMPI_COMM_WORLD_RANK" in env:
        names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    elif "PMI_RANK" in env and "MPI_LOCALRANKID" in env:  # srun --mpi=pmi2 sets the first alone.
        names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    else:
        return None
    rank, size, local_rank, local_size = (int(env[name]) for name in names)
    return RankInfo(rank, size, local_rank, local_size, "mpirun")


def _from_srun(env: Variables) -> RankInfo | None:
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, but it is alone.
    if "SLURM_STEP_NUM_TASKS" not in env or (env["SLURM_PROCID"] == "0" and _only_inherits_step(env)):
        return None
    tasks_per_node = [
        int(tasks)
        for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(times or 1))
    ]
    rank, size, local_rank = (int(env[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
    return RankInfo(rank, size, local_rank, tasks_per_node[int(env["SLURM_NODEID"])], "srun")


def _only_inherits_step(env: Variables) -> bool:
    """Whether this was typed in a shell from `srun --pty`, or is in a batch job that a step submitted.

    The variables cannot tell, since each srun and sbatch hands them on. Slurm's task process can: it leads a
    session only if it has the terminal, and a shell there gives each command a process group of its own.
    """
    task = int(env.get("SLURM_TASK_PID", -1))
    if _is_batch_script(task):
        return True
    try:
        return "SLURM_PTY_PORT" in env and os.getsid(task) == task != os.getpgid(0)
    except OSError:  # A container may hide the task.
        return os.isatty(0) and os.isatty(1)


def _is_batch_script(pid: int) -> bool:
    """By the title of its parent, `slurmstepd: [12.batch]`, or where root's processes are hidden, by name."""
    with suppress(OSError):
        parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[1])
        with suppress(OSError):
            return b".batch]" in Path(f"/proc/{parent}/cmdline").read_bytes()
        return b"/slurm_script\0" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False
