"""Which run the screen shows, and which runs it overlays on that one's charts."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from dmon.catalog.live_runs import LiveRuns
from dmon.discovery.files import RunFiles
from dmon.health.results import ENDED
from dmon.live.preview import preview
from dmon.model.run import ReadState, Run
from dmon.snapshot import Snapshot
from dmon.snapshot.build import OpenRun

# A candidate is read for this long before the ends of its files decide whether it is a run.
PEEK_S = 0.005
READ_SLICE_S = 0.2
PEEKS_PER_CALL = 4


class Selection:
    """The shown run. Until the user picks one, it moves on to a newer run when the shown one has ended."""

    def __init__(self, runs: LiveRuns, fixed: bool) -> None:
        self._runs = runs
        self.opened: OpenRun | None = None
        self._overlay: list[Path] = []
        self._fixed = fixed
        self._known: set[Path] = set()
        self._newer: RunFiles | None = None
        # A candidate that must be read further before it is known to be a run or not.
        self.undecided: Run | None = None
        self._has_others = False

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
            return f"{why} Showing its last readings."
        if self._newer:
            return f"A new run has begun: {self._newer.name}. Press r to pick it."
        return next(iter(self._runs.found.notices), None)

    def has_other_runs(self) -> bool:
        """Reads a little of a few candidates at each call, until one proves to be a run."""
        others = (each for each in self._runs.candidates if each.path not in self.paths)
        if not self._has_others:
            states = (self._runs.probe(files, PEEK_S) for files in islice(others, PEEKS_PER_CALL))
            self._has_others = any(state in (ReadState.LOADING, ReadState.UP_TO_DATE) for state in states)
        return self._has_others and len(self._runs.candidates) > 1

    def pick(self, path: Path) -> None:
        if self._runs.exists(path):
            self.opened, self._fixed, self._newer = self._runs.open(path), True, None

    def overlay(self, paths: Sequence[Path]) -> None:
        self.pick(paths[0])
        self._overlay = list(paths[1:])

    def toggle_overlay(self, path: Path) -> None:
        if path in self._overlay:
            self._overlay.remove(path)
        else:
            self._overlay.append(path)

    def refresh(self, relisted: bool, shown: Snapshot | None) -> bool:
        """Open a first run, or notice a new one. Returns whether there is more to read before it can."""
        if relisted or self.undecided:
            self.undecided = None
            if self.opened is None:
                self._open_first()
            else:
                self._notice_new()
        if (
            self._newer
            and self.opened
            and self._newer.path in [part.path for part in self.opened.run.files.parts]
        ):
            self._newer = None
        gone = self.opened is not None and not self._runs.exists(self.opened.run.files.path)
        if self._newer and (gone or (not self._fixed and shown and shown.state in (*ENDED, "silent"))):
            if self._runs.exists(self._newer.path):
                self.opened = self._runs.open(self._newer.path)
            self._newer = None
        return self.undecided is not None

    def _open_first(self) -> None:
        """Show the most recently active run. Of several paths, show the first's and overlay the others'."""
        candidates, paths = self._runs.candidates, self._runs.query.paths
        groups = [[each for each in candidates if _is_under(each, path)] for path in paths if len(paths) > 1]
        firsts = [files for group in groups or [candidates] if (files := self._first_run(group))]
        if firsts and not self.undecided:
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
            state = self._runs.probe(files, PEEK_S)
            if state is ReadState.UNDECIDED and not preview(files, self._runs.query):
                state = self._runs.probe(files, READ_SLICE_S)
                if state is ReadState.UNDECIDED:
                    self.undecided = self._runs.open(files.path).run
            if state is not ReadState.NO_TRAINING:
                return None if self.undecided else files
        return None


def _is_under(run: RunFiles, path: Path) -> bool:
    return any(file.path.is_relative_to(path) for file in run.files)
