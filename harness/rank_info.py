"""A process's rank in its job."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """A process's number among all of the job's processes, and among those of its host."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # "harness", "torchrun", "deepspeed", "composer", "mpirun", "srun", "env", or None for a lone process.
    launcher: str | None = None
