"""Which of the runs the screen shows, and which it lays over that one."""

from pathlib import Path

from dmon.catalog.live_runs import LiveRuns
from dmon.discovery.files import RunFiles
from dmon.health.findings import ENDED
from dmon.live.preview import preview
from dmon.snapshot import Snapshot
from dmon.snapshot.build import OpenRun

# A candidate is read for this long before the ends of its files decide whether it is a run.
PEEK_S = 0.005
READ_SLICE_S = 0.2


class Selection:
    def __init__(self, runs: LiveRuns, fixed: bool) -> None:
        self._runs = runs
        self.opened: OpenRun | None = None
        self._overlay: list[Path] = []
        # Once the person has picked a run, dmon no longer moves to a newer one by itself.
        self._fixed = fixed
        self._known: set[Path] = set()
        self._newer: RunFiles | None = None
        self._undecided = False

    @property
    def overlaid(self) -> list[OpenRun]:
        others = (path for path in self._overlay if self._runs.exists(path))
        return [opened for path in others if (opened := self._runs.open(path)) is not self.opened]

    @property
    def paths(self) -> set[Path]:
        return {*self._overlay, *([self.opened.run.files.path] if self.opened else [])}

    @property
    def notice(self) -> str | None:
        if self.opened and not self._runs.exists(path := self.opened.run.files.path):
            why = next(iter(self._runs.found.notices), f"{path} is gone.")
            return f"{why} This is what it last held."
        if self._newer:
            return f"A new run has begun: {self._newer.name}. Press r to pick it."
        return next(iter(self._runs.found.notices), None)

    def pick(self, path: Path) -> None:
        if self._runs.exists(path):
            self.opened, self._fixed, self._newer = self._runs.open(path), True, None

    def toggle_overlay(self, path: Path) -> None:
        self._overlay = (
            [each for each in self._overlay if each != path]
            if path in self._overlay
            else [*self._overlay, path]
        )

    def refresh(self, relisted: bool, shown: Snapshot | None) -> bool:
        """Open a first run, or notice a new one. Returns whether there is more to read before it can."""
        if relisted or self._undecided:
            self._undecided = False
            if self.opened is None:
                self._open_first()
            else:
                self._notice_new()
        gone = self.opened is not None and not self._runs.exists(self.opened.run.files.path)
        if self._newer and (gone or (not self._fixed and shown and shown.state in (*ENDED, "silent"))):
            if self._runs.exists(self._newer.path):
                self.opened = self._runs.open(self._newer.path)
            self._newer = None
        return self._undecided

    def _open_first(self) -> None:
        """The most recently active run, or with several paths that of the first, under those of the
        others.
        """
        candidates, paths = self._runs.candidates, self._runs.query.paths
        groups = (
            [[each for each in candidates if _is_under(each, path)] for path in paths]
            if len(paths) > 1
            else []
        )
        firsts = [files for group in groups or [candidates] if (files := self._first_run(group))]
        if firsts and not self._undecided:
            self.opened = self._runs.open(firsts[0].path)
            self._overlay = list(dict.fromkeys(files.path for files in firsts[1:]))
            self._known = {files.path for files in candidates}

    def _notice_new(self) -> None:
        fresh = [files for files in self._runs.candidates if files.path not in self._known]
        if newer := self._first_run(fresh):
            self._newer = newer
            self._known.add(newer.path)

    def _first_run(self, candidates: list[RunFiles]) -> RunFiles | None:
        for files in candidates:
            is_run = self._runs.is_run(files, PEEK_S)
            if is_run is None:
                is_run = bool(preview(files, self._runs.query)) or self._runs.is_run(files, READ_SLICE_S)
            if is_run is None:
                self._undecided = True
                return None
            if is_run:
                return files
        return None


def _is_under(run: RunFiles, path: Path) -> bool:
    return any(file.path.is_relative_to(path) for file in run.files)
