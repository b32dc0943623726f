"""Tells whether a process that has raised before it trained would have been a rank."""

import sys

from harness.follow import parents
from harness.follow_settings import Settings
from harness.jsonl.last_record import last_field
from harness.rank_info import RankInfo


def is_a_ranks(settings: Settings) -> bool:
    """Not a probe such as `python -c "import flash_attn"`, a helper, or a launcher of failed ranks."""
    if sys.argv[0] in ("-c", "-", "") or settings.harness_run:
        return False
    rank = parents.given_rank()
    # A task of srun's or MPI's may be a launcher itself.
    if rank and (rank.launcher not in ("srun", "mpirun") or _is_awaited(settings, rank)):
        return True
    return not (settings.marked_runs("started") or parents.python_parents_variables())


def _is_awaited(settings: Settings, rank: RankInfo) -> bool:
    """Whether the ranks that have started are this task's peers."""
    logs = [log for run in settings.marked_runs("started")[-1:] for log in run.glob("rank*.jsonl")]
    is_missing = f"rank{rank.rank}.jsonl" not in (log.name for log in logs)
    return is_missing and any(last_field(log, "start", "world_size", 0) == rank.world_size for log in logs)
