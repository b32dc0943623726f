"""Reads the hidden files by which `dmon run` marks the runs of one command, and shows that it is alive."""

import contextlib
import os
import time
from pathlib import Path

_STARTED, _ENDED = ".started-", ".ended-"
# The command's watcher touches its mark every few seconds, unless it has been killed.
STALE_S = 20.0
# A file server's clock may be behind this host's by this much.
CLOCK_S = 120.0


class CommandWatch:
    """Tells whether the command behind a run still runs, and so may yet fail or train again."""

    def __init__(self) -> None:
        # Each mark's last time of change, and when this process first saw that one.
        self._seen: dict[Path, tuple[float, float]] = {}

    def is_running(self, run: Path) -> bool:
        # A `dmon wait` under the command itself would wait for ever.
        others = (each for each in _commands_of(run) if each not in os.environ.get("PYTHON_DMON_RUN", ""))
        return any(
            self._is_fresh(run / f"{_STARTED}{each}")
            for each in others
            if not (run / f"{_ENDED}{each}").exists()
        )

    def _is_fresh(self, mark: Path) -> bool:
        with contextlib.suppress(OSError), mark.open("rb") as file:
            changed = os.fstat(file.fileno()).st_mtime
            if self._seen.get(mark, (None,))[0] != changed:
                self._seen[mark] = changed, time.monotonic()
            return time.time() - changed < CLOCK_S and time.monotonic() - self._seen[mark][1] < STALE_S
        return False


def in_turn(runs: list[Path]) -> list[Path]:
    """The runs in the order in which they began, if one command has written them all. Otherwise none."""
    is_one_command = runs and set.intersection(*map(_commands_of, runs))
    return sorted(runs, key=lambda run: (len(run.name), run.name)) if is_one_command else []


def next_run(run: Path) -> Path | None:
    """The one that the same command has begun after it."""
    marks = (mark for each in _commands_of(run) for mark in run.parent.glob(f"*/{_STARTED}{each}"))
    runs = in_turn(list({run, *(mark.parent for mark in marks)}))
    return next(iter(runs[runs.index(run) + 1 :]), None) if runs else None


def _commands_of(run: Path) -> set[str]:
    return {each for mark in run.glob(f"{_STARTED}*") if (each := mark.name.removeprefix(_STARTED)).isalnum()}
