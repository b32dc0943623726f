"""Reads the rank of a task that srun has started."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from harness.rank_info import RankInfo


def detect(env: Mapping[str, str]) -> RankInfo | None:
    if env["SLURM_PROCID"] == "0" and _only_inherits_step(env):
        return None
    tasks_per_node = [
        int(tasks)
        for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(times or 1))
    ]
    rank, size, local_rank = (int(env[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
    return RankInfo(rank, size, local_rank, tasks_per_node[int(env["SLURM_NODEID"])], "srun")


def _only_inherits_step(env: Mapping[str, str]) -> bool:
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
