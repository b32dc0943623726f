"""The list of runs that the picker shows."""

import time
from dataclasses import replace
from pathlib import Path

from dmon.catalog.live_runs import LiveRuns
from dmon.model.curve import EMPTY_CURVE
from dmon.model.run import ReadState
from dmon.snapshot import Snapshot

_STILL_WRITING = ("running", "starting", "hung")


class RunList:
    """A small snapshot of each run under the paths. The runs are read a slice of time at a time."""

    def __init__(self, runs: LiveRuns) -> None:
        self._runs = runs
        # Each run that has been read, with its modification time then.
        self._listed: dict[Path, tuple[float, Snapshot]] = {}

    @property
    def open_paths(self) -> set[Path]:
        """The runs to keep open: those still being read, and those that still change."""
        live = {path for path, (_, run) in self._listed.items() if run.state in _STILL_WRITING}
        return live | {files.path for files in self._runs.candidates if files.path not in self._listed}

    def refresh(self, shown: Snapshot, now: float, budget_s: float) -> tuple[tuple[Snapshot, ...], int]:
        """The runs that have been read, and how many have not."""
        deadline, open_paths = time.monotonic() + budget_s, self.open_paths
        listing, unlisted = [], 0
        for files in self._runs.candidates:
            modified, run = self._listed.get(files.path, (None, None))
            is_due = modified != files.modified or files.path in open_paths
            if files.path == shown.path:
                run = shown
            elif is_due and time.monotonic() < deadline:
                opened = self._runs.open(files.path)
                opened.run.refresh(now, budget_s)
                if opened.run.caught_up:
                    if self._runs.probe(files) is ReadState.NO_TRAINING:
                        continue
                    run = _last_values(opened.snapshot(now))
                    self._listed[files.path] = (files.modified, run)
            if run is None:
                unlisted += 1
            else:
                listing.append(run)
        return tuple(listing), unlisted


def _last_values(run: Snapshot) -> Snapshot:
    """Copies of the little that a listing shows, since a curve keeps its whole table alive."""
    rate = run.tokens and replace(run.tokens, curve=EMPTY_CURVE)
    run = replace(run, progress=EMPTY_CURVE, memory=EMPTY_CURVE, tokens=rate, throughput=None)
    return replace(run, loss=run.loss[-1:].copied(), eval_loss=run.eval_loss.copied())
