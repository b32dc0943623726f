"""The model of a run: finds and follows logs, keeps their readings and judges the job's health."""

import os
from pkgutil import extend_path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dmon.actions.read import Run

__all__ = ["read"]

# Keeps a user's own folder of this name importable.
__path__ = extend_path(__path__, __name__)


def read(path: str | os.PathLike[str]) -> "list[Run]":
    """The runs in a log or a folder of logs, the most recently active first.

    Each has `name`, `state`, `config` and `to_pandas()`. Raises OSError if the path cannot be read, and
    ValueError if it holds no run.
    """
    # Not at the top: every rank of a job imports this package for its GPU probes.
    from dmon.actions.read import read_runs

    return read_runs(path)
