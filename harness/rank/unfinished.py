"""Finds the run that a new job may have been meant to continue, as in a chain of `--dependency` jobs."""

import json
import os
import re
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from harness.checkpoint import files
from harness.errors import Refusal
from harness.launch import run_folder

# Each run costs one small read. On a slow file server the search stops short, after the likeliest runs.
SEARCH_S = 2.0
# Of the same command's runs, only the latest few have their checkpoints opened.
MAX_RUNS = 10
TAIL_BYTES = 1 << 16


def notice(new: Path, checkpoints_of: Callable[[Path], Path]) -> str | None:
    """Names the run that got furthest, among those of `new`'s command since the last one that finished."""
    since = takewhile(lambda run: not _has_finished(run), _same_command(new)[:MAX_RUNS])
    steps = {run: _saved_step(checkpoints_of(run)) for run in since if not run_folder.is_live(run)}
    best = max(steps, key=steps.__getitem__, default=None)
    if best is None or not steps[best]:
        return None
    return (
        f"this run begins from step 0. The run {best.name} of the same command did not finish, and has a "
        f"checkpoint of step {steps[best]}. To continue that one, give {shlex.join(['--name', best.name])}"
    )


def _same_command(new: Path) -> list[Path]:
    """The most recently written first."""
    own, deadline = run_folder.owner_of(new), time.monotonic() + SEARCH_S
    runs, of_own_task = {}, []
    for run in _likeliest_first(new) if own else ():
        other = run_folder.owner_of(run)
        # Release 0.1.0 noted no seed.
        if other.get("command") == own["command"] and other.get("seed", own["seed"]) == own["seed"]:
            with suppress(OSError):
                runs[run] = (run / "rank0.jsonl").stat().st_mtime
                of_own_task += [run] * (other.get("task") == own["task"])
        if time.monotonic() > deadline:
            break
    # An array is a sweep, where each task has runs of its own, or else a chain such as --array=0-9%1.
    return sorted(of_own_task or runs, key=runs.__getitem__, reverse=True)


def _likeliest_first(new: Path) -> list[Path]:
    """By name alone, which costs one listing. Default names hold the script's, then a job id or the time."""
    stem = re.sub(r"[-_\d]+$", "", new.name)

    def likelihood(run: Path) -> tuple[bool, list[int]]:
        return run.name.startswith(stem), [int(number) for number in re.findall(r"\d+", run.name)]

    try:
        return sorted(set(new.parent.iterdir()) - {new}, key=likelihood, reverse=True)
    except OSError:
        return []


def _has_finished(run: Path) -> bool:
    """Whether its last attempt has. A log that ends in steps is of a run that was killed."""
    with suppress(OSError), (run / "rank0.jsonl").open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL_BYTES))
        for line in reversed(log.readlines()):
            with suppress(ValueError, KeyError, TypeError):
                if (record := json.loads(line))["event"] in ("start", "end"):
                    return bool(record.get("status") == "finished")
    return False


def _saved_step(folder: Path) -> int:
    """0 without a checkpoint that opens."""
    with suppress(OSError):
        for path in files.newest_first(folder):
            with suppress(Exception, Refusal):  # Damage shows as nearly any error.
                return int(files.read(path)["step"])
    return 0
