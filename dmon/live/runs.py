"""The runs under some paths, as they come and go."""

import math
import time
from pathlib import Path

from dmon import catalog
from dmon.catalog import Query
from dmon.discovery.files import Found, RunFiles
from dmon.observe import Observer

# Folders are listed again after this many seconds, or after this many times what the listing cost.
RELIST_S, RELIST_COSTS = 2.0, 500
# A file event brings the listing forward, but a job that creates files all the time must not keep it busy.
WOKEN_RELIST_COSTS = 20


class LiveRuns:
    def __init__(self, query: Query) -> None:
        self.query = query
        self.found = Found((), 0)
        self._by_path: dict[Path, RunFiles] = {}
        self._observers: dict[Path, Observer] = {}
        # Candidates that said nothing about training, and their modification time then.
        self._mute: dict[Path, float] = {}
        self._listed, self._listing_cost = -math.inf, 0.0

    def relist(self, woken: bool = False) -> bool:
        """List the folders again if that is due. Returns whether it did."""
        wait = (
            self._listing_cost * WOKEN_RELIST_COSTS
            if woken
            else max(RELIST_S, self._listing_cost * RELIST_COSTS)
        )
        if time.monotonic() < self._listed + wait:
            return False
        began = time.thread_time()
        self.found = catalog.find(self.query)
        # The first listing also looks into files, which later ones need not.
        self._listing_cost = min(time.thread_time() - began, self._listing_cost * 2 + RELIST_S / RELIST_COSTS)
        self._listed = time.monotonic()
        self._by_path = {files.path: files for files in self.found.runs}
        for path, observer in self._observers.items():
            if path in self._by_path:
                observer.run.set_files(self._by_path[path])
        return True

    @property
    def candidates(self) -> list[RunFiles]:
        """The most recently modified first, without those that are known to be no run."""
        return [files for files in self.found.runs if self._mute.get(files.path) != files.modified]

    def is_there(self, path: Path) -> bool:
        return path in self._by_path

    def observer(self, path: Path) -> Observer:
        if path not in self._observers:
            self._observers[path] = catalog.open_run(self._by_path[path], self.query, "follow")
        return self._observers[path]

    def is_run(self, files: RunFiles, budget_s: float = math.inf) -> bool | None:
        """Reads on in a candidate, for this long at most. None while that is too little to tell."""
        run = self.observer(files.path).run
        if not run.exists:
            run.refresh(time.time(), budget_s)
        if run.exists or not run.caught_up:
            return run.exists or None
        # A file that becomes readable keeps its modification time.
        if not any(source.out_of_reach for source in run.sources):
            self._mute[files.path] = files.modified
        return False

    @property
    def problems(self) -> list[str]:
        sources = (source for observer in self._observers.values() for source in observer.run.sources)
        return [f"{source.spec.path} {source.problem}" for source in sources if source.problem]

    def keep_only(self, paths: set[Path]) -> None:
        """Free the runs that nobody is looking at."""
        for path, observer in list(self._observers.items()):
            if path not in paths and (observer.run.exists or path not in self._by_path):
                del self._observers[path]
