"""Tells a rank that a launcher gave to a process from variables that the process has only inherited."""

import os
from contextlib import suppress
from pathlib import Path

from harness import rank_env
from harness.follow_settings import SETTINGS_VARIABLE
from harness.launch import process_state
from harness.rank_info import RankInfo


def rank_in(variables: rank_env.Variables) -> RankInfo | None:
    with suppress(KeyError, ValueError):
        return rank_env.detect(variables)
    return None


def given_rank() -> RankInfo | None:
    """The rank that a launcher gave to this very process, and not to a Python process that started it."""
    own, parents = rank_in(os.environ), python_parents_variables()
    return None if parents and rank_in(parents) == own else own


def python_parents_variables() -> dict[str, str] | None:
    """None unless another Python process under the same command has started this one."""
    with suppress(OSError):
        if Path(f"/proc/{os.getppid()}/exe").readlink().name.startswith("python"):
            variables = process_state.variables(os.getppid())
            return variables if SETTINGS_VARIABLE in variables else None
    return None
