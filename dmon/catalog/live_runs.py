"""Keeps track of the runs under some paths, as they appear and disappear."""

import contextlib
import math
import stat
import time
from dataclasses import replace
from pathlib import Path

from dmon.catalog.query import Query
from dmon.catalog.runs import find, open_run
from dmon.discovery.files import FoundRuns, OutOfTime, RunFiles
from dmon.discovery.walk import LISTED_PER_S
from dmon.model.headline import MetricChoice
from dmon.model.run import ReadState
from dmon.snapshot.build import OpenRun

# Folders are listed again after this many seconds, or after this many times what the listing cost.
RELIST_S, RELIST_COSTS = 2.0, 500
# A file event brings the listing forward, but a job that creates files all the time must not keep it busy.
WOKEN_RELIST_COSTS = 20
JOIN_GROWTH = 1.5
# With more files than this, a listing is a load on the file server, and waits for a sign that it is needed.
MANY_FILES = 500
# Without one, it waits this many times as long as the folders had been unchanged at the last listing.
QUIET_GROWTH = 4


class LiveRuns:
    """A query's candidate runs, listed again from time to time, and those of them that are being read."""

    def __init__(self, query: Query, join_s: float = math.inf) -> None:
        """If joining takes longer than `join_s`, the runs are listed apart at first."""
        self.query, self._join_s = query, join_s
        self.found = FoundRuns((), 0)
        self._by_path: dict[Path, RunFiles] = {}
        self._open_runs: dict[Path, OpenRun] = {}
        # Candidates that hold no training, and their modification time then.
        self._not_runs: dict[Path, float] = {}
        self._listed, self._listing_cost = -math.inf, 0.0
        # The modification times of the folders, and when they were last seen to change.
        self._folder_times: list[float] = []
        self._folders_changed = -math.inf

    def relist(self, woken: bool = False) -> bool:
        """List the folders again if that is due. Returns whether it did."""
        cost = self._listing_cost
        wait_s = cost * WOKEN_RELIST_COSTS if woken else max(RELIST_S, cost * RELIST_COSTS)
        if time.monotonic() < self._listed + wait_s or not (woken or self._may_have_changed()):
            return False
        began = time.thread_time()
        try:
            self.found, self._join_s = find(self.query, self._join_s), math.inf
        except OutOfTime:
            # The next listing follows at once, and has longer, since live files must be looked into again.
            self.found, self._join_s = find(replace(self.query, joins=False)), self._join_s * JOIN_GROWTH
        # The first listing also looks into files, which later ones need not.
        self._listing_cost = min(time.thread_time() - began, cost * 2 + RELIST_S / RELIST_COSTS)
        self._listed = time.monotonic() if self._join_s == math.inf else -math.inf
        self._by_path = self._keep_paths()
        for path, opened in self._open_runs.items():
            if path in self._by_path:
                opened.run.set_files(self._by_path[path])
        return True

    def _may_have_changed(self) -> bool:
        """Folders that have not changed are listed less and less often."""
        if (count := self.found.files_seen) <= MANY_FILES or self._listed == -math.inf:
            return True
        now, times = time.monotonic(), []
        for path in {*self.query.paths, *(files.path for files in self.found.runs[:1])}:
            with contextlib.suppress(OSError):
                times += [status.st_mtime] if stat.S_ISDIR((status := path.stat()).st_mode) else []
        if sorted(times) != self._folder_times:
            self._folder_times, self._folders_changed = sorted(times), now
        unchanged_s = self._listed - self._folders_changed
        return now >= self._listed + min(QUIET_GROWTH * unchanged_s, count / LISTED_PER_S)

    def _keep_paths(self) -> dict[Path, RunFiles]:
        """A run that is being read stays under its path when its first file is rotated away or joined."""
        paths, twice = {files.path for files in self.found.runs}, []
        for path, opened in self._open_runs.items():
            if path not in paths and (moved := self.found.successor_of(opened.run.files)):
                if moved.path in self._open_runs:
                    # Two open runs have become one. It is listed once, and whoever shows either goes on.
                    twice += [replace(moved, path=path)] * opened.run.has_training
                else:
                    runs = (replace(moved, path=path) if each is moved else each for each in self.found.runs)
                    self.found = replace(self.found, runs=tuple(runs))
        return {files.path: files for files in (*self.found.runs, *twice)}

    @property
    def candidates(self) -> list[RunFiles]:
        """The most recently modified first, without those that are known to be no run."""
        return [files for files in self.found.runs if self._not_runs.get(files.path) != files.modified]

    def exists(self, path: Path) -> bool:
        return path in self._by_path

    def open(self, path: Path) -> OpenRun:
        if path not in self._open_runs:
            self._open_runs[path] = open_run(self._by_path[path], self.query, "follow")
        return self._open_runs[path]

    @property
    def open_runs(self) -> list[OpenRun]:
        return list(self._open_runs.values())

    def choose_metric(self, choice: MetricChoice | None) -> None:
        self.query = replace(self.query, metric=choice)
        for opened in self._open_runs.values():
            opened.metric = choice

    def probe(self, files: RunFiles, budget_s: float = math.inf) -> ReadState:
        """Read a candidate, for this long at most, to learn whether it holds any training."""
        run = self.open(files.path).run
        if not run.has_training:
            run.refresh(time.time(), budget_s)
        # A file that becomes readable keeps its modification time.
        if run.state is ReadState.NO_TRAINING and not any(log.has_io_error for log in run.logs):
            self._not_runs[files.path] = files.modified
        return run.state

    @property
    def problems(self) -> list[str]:
        return [problem for opened in self._open_runs.values() for problem in opened.run.problems]

    def keep_only(self, paths: set[Path]) -> None:
        """Close the other runs, to free their memory."""
        for path, opened in list(self._open_runs.items()):
            if path not in paths and (opened.run.has_training or path not in self._by_path):
                del self._open_runs[path]
