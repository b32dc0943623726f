"""Reads a process's rank from the environment variables of whatever started it."""

import zlib
from collections.abc import Mapping
from pathlib import Path

from harness.rank_info import RankInfo

Variables = Mapping[str, str]


def detect(env: Variables) -> RankInfo | None:
    """Launchers nest and the outer one's variables stay set, so the innermost is asked first.

    Raises KeyError or ValueError if the variables are incomplete or malformed.
    """
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, but it is alone.
    if (found := _from_rank_variables(env) or _from_mpi(env)) or "SLURM_STEP_NUM_TASKS" not in env:
        return found
    from harness import slurm_step

    return slurm_step.detect(env)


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
