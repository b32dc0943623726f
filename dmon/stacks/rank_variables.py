"""Reads a process's rank from the variables of its launcher."""

from collections.abc import Mapping
from typing import NamedTuple

# The names of a rank, the world size, the local rank and the local size. Launchers nest, and the outer one's
# variables stay set, so the innermost comes first. The first row is torchrun's, DeepSpeed's and Composer's.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# These are equal on all ranks of one job, and tell it from another on the same host.
_SHARED = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)
# Far more than a node runs. A larger local size is a mistake.
MOST_LOCAL_RANKS = 4096


class RankVariables(NamedTuple):
    """What a process's variables say. Its children inherit them, so they do not make it a rank."""

    rank: int | None = None
    world_size: int | None = None
    # All ranks of its node, where the launcher tells them.
    on_node: tuple[int, ...] = ()
    # Lightning sets only these two, and the rank follows from the number of ranks on a node.
    node_and_local_rank: tuple[int, int] | None = None

    @property
    def identity(self) -> int | tuple[int, int] | None:
        return self.node_and_local_rank if self.rank is None else self.rank


def read_rank(variables: Mapping[str, str]) -> RankVariables:
    def number(name: str) -> int | None:
        text = variables.get(name, "")
        return int(text) if text.isdecimal() and len(text) < 10 else None

    for names in _LAUNCHERS:
        rank, size, local, local_size = map(number, names)
        if rank is not None:
            local_size = local_size or number("LOCAL_SIZE")
            if local is None or not local_size or local_size > MOST_LOCAL_RANKS:
                return RankVariables(rank, size)
            # MPI may deal the ranks out over the nodes in turn.
            is_block = names[0] == "RANK" or local_size == size
            return RankVariables(rank, size, tuple(range(rank - local, rank - local + local_size)) * is_block)
    node, local, size = number("NODE_RANK"), number("LOCAL_RANK"), number("WORLD_SIZE")
    # A batch script has SLURM_PROCID too, but only srun's tasks have this one.
    tasks = number("SLURM_STEP_NUM_TASKS")
    if node is not None and local is not None and size and size != tasks:
        return RankVariables(local if node == 0 else None, size, node_and_local_rank=(node, local))
    if tasks:
        on_node = (int(task) for task in variables.get("SLURM_GTIDS", "").split(",") if task.isdecimal())
        return RankVariables(number("SLURM_PROCID"), tasks, tuple(on_node))
    return RankVariables(world_size=size)


def job_key(variables: Mapping[str, str]) -> tuple[str | None, ...]:
    return tuple(map(variables.get, _SHARED))
