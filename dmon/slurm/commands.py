"""Runs Slurm's commands, with a time limit and without the user's own defaults."""

import os
import re
import subprocess
from functools import cache

TIMEOUT_S = 10.0
# Defaults that a user sets for these commands would filter or reshape their answers.
_USERS_DEFAULTS = ("SQUEUE_", "SACCT_")


def run_slurm(*command: str) -> subprocess.CompletedProcess[str] | None:
    """None where the command is not installed, or gives no answer in time."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_USERS_DEFAULTS)}
    try:
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            # The second keeps a long list of an array's tasks from being cut.
            env={**environment, "SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"},
            stdin=subprocess.DEVNULL,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None


@cache
def release() -> tuple[int, ...]:
    """Such as (22, 5). It asks no daemon."""
    done = run_slurm("srun", "--version")
    return tuple(map(int, re.findall(r"\d+", done.stdout if done else "")[:2]))
