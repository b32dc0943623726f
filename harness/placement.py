"""Where this process stands in the job, as its launcher tells it."""

from dataclasses import dataclass

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # "harness", "torchrun", "deepspeed", "composer", "mpirun", "srun", "env", or None for a lone process.
    launcher: str | None = None
