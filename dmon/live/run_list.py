"""The list of runs that the leaderboard shows."""

import time
from pathlib import Path

from dmon.catalog.live_runs import LiveRuns
from dmon.leaderboard import Result
from dmon.model.run import ReadState
from dmon.snapshot import Snapshot

_STILL_WRITING = ("running", "starting", "hung")


class RunList:
    """The result of each run under the paths. The runs are read a slice of time at a time."""

    def __init__(self, runs: LiveRuns) -> None:
        self._runs = runs
        # Each run that has been read, with its modification time then.
        self._listed: dict[Path, tuple[float, Result]] = {}

    @property
    def open_paths(self) -> set[Path]:
        """The runs to keep open: those still being read, and those that still change."""
        live = {path for path, (_, each) in self._listed.items() if each.run.state in _STILL_WRITING}
        return live | {files.path for files in self._runs.candidates if files.path not in self._listed}

    def refresh(self, shown: Snapshot, now: float, budget_s: float) -> tuple[tuple[Result, ...], int]:
        """The runs that have been read, and how many have not."""
        deadline, open_paths = time.monotonic() + budget_s, self.open_paths
        listing, unlisted = [], 0
        for files in self._runs.candidates:
            modified, run = self._listed.get(files.path, (None, None))
            is_due = modified != files.modified or files.path in open_paths
            if files.path == shown.path:
                run = Result.of(shown)
            elif is_due and time.monotonic() < deadline:
                opened = self._runs.open(files.path)
                opened.run.refresh(now, budget_s)
                if opened.run.caught_up:
                    if self._runs.probe(files) is ReadState.NO_TRAINING:
                        continue
                    run = Result.of(opened.snapshot(now))
                    self._listed[files.path] = (files.modified, run)
            if run is None:
                unlisted += 1
            else:
                listing.append(run)
        return tuple(listing), unlisted
