"""Reads pages of output on a thread of its own, so that a slow file system never delays a key."""

import contextlib
import queue
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from dmon.output import FilePane, FoldedPane, OutputFile, OutputLine

Pane: TypeAlias = FilePane | FoldedPane

# A page is read again after this many seconds, or after this many times the CPU time that it took.
REFRESH_S, REFRESH_COSTS = 0.5, 20
# Of a job's many files, no more than this many are looked at in a second.
FILES_PER_S = 250
# A page that no view has fetched for this long may be off screen.
UNFETCHED_S = 5.0


@dataclass(frozen=True)
class OutputChoice:
    """A part of a run's output: one file, one rank's lines in a file, or several files folded."""

    label: str
    files: tuple[OutputFile, ...]
    only_rank: int | None = None
    folded: bool = False

    @property
    def identity(self) -> object:
        """Stays the same while a replay moves the files' ends."""
        return [file.path for file in self.files], self.only_rank, self.folded

    def open(self) -> Pane:
        return FoldedPane(self.files) if self.folded else FilePane(self.files[0], self.only_rank)


@dataclass(frozen=True)
class Page:
    """The lines of output that are on screen."""

    lines: tuple[OutputLine, ...] = ()
    following: bool = True
    # How far into the output it ends, and the start of the line that a search or a jump found.
    share: float = 1.0
    found: int | None = None
    notice: str = ""


class Pager:
    """Each public method queues a task for the pager's thread, which calls `on_change` when the page changes.

    The pager either follows the end of the output (`_top` is None) or stays at the offset `_top`. Scrolling
    up, a search or a jump makes it stay. Scrolling to the end, or another choice, makes it follow again.
    """

    def __init__(self, on_change: Callable[[], object]) -> None:
        self._on_change = on_change
        self._tasks: queue.Queue[Callable[[Pane], None]] = queue.Queue()
        self._wanted: tuple[OutputChoice, int] | None = None
        self._page: Page | None = None
        self._fetched_at = 0.0
        # Only the thread uses the rest.
        self._top: int | None = None
        self._found: int | None = None
        self._notice = ""
        self._height = 1

    def page(self, choice: OutputChoice, height: int) -> Page | None:
        """The page that was last read, if any. The pager refreshes it for as long as this is called."""
        before, self._wanted, self._fetched_at = self._wanted, (choice, max(height, 1)), time.monotonic()
        if before is None:
            threading.Thread(target=self._run, name="pager", daemon=True).start()
        elif before[0].identity != choice.identity:
            self._page = None
            self.scroll_to(None)
        if before != self._wanted:
            self._tasks.put(lambda pane: None)
        return self._page

    def scroll_by(self, count: int) -> None:
        def task(pane: Pane) -> None:
            last_page = pane.before(pane.end, self._height)
            last_top = last_page[0].start if last_page else 0
            top = last_top if self._top is None else self._top
            lines = pane.before(top, -count)[:1] if count < 0 else pane.after(top, count + 1)[-1:]
            top = lines[0].start if lines else top
            self._top, self._notice = (None if count > 0 and top >= last_top else top), ""

        self._tasks.put(task)

    def scroll_to(self, top: int | None) -> None:
        self._tasks.put(lambda pane: self._set_top(top))

    def go_to_line(self, number: int) -> None:
        def task(pane: Pane) -> None:
            if isinstance(pane, FilePane):
                self._reveal(pane, pane.start_of_line(number))

        self._tasks.put(task)

    def search(self, regex: bytes, if_missing: str, backwards: bool, from_start: bool) -> None:
        """Starts at the last match, and wraps around."""

        def task(pane: Pane) -> None:
            position, pattern = 0, re.compile(regex)
            if self._found is not None and not from_start:
                position = self._found if backwards else next((x.end for x in pane.after(self._found, 1)), 0)
            found = pane.find(pattern, position, backwards)
            if found is None and (position or backwards):
                found = pane.find(pattern, pane.end if backwards else 0, backwards)
            if found is None:
                self._found, self._notice = None, if_missing
            else:
                self._reveal(pane, found)

        self._tasks.put(task)

    def _set_top(self, top: int | None, found: int | None = None) -> None:
        self._top, self._found, self._notice = top, found, ""

    def _reveal(self, pane: Pane, start: int) -> None:
        self._set_top(next((line.start for line in pane.before(start, self._height // 4)), start), start)

    def _run(self) -> None:
        pane: Pane | None = None
        opened, refresh_s = None, REFRESH_S
        sizes: list[int] = []
        sized: object = None
        next_look = 0.0
        while True:
            tasks = []
            with contextlib.suppress(queue.Empty):
                tasks.append(self._tasks.get(timeout=refresh_s))
            while not self._tasks.empty():
                tasks.append(self._tasks.get())
            assert self._wanted
            choice, self._height = self._wanted
            began = time.thread_time()
            try:
                if choice.identity != sized or time.monotonic() >= next_look:
                    sizes, sized = [file.path.stat().st_size for file in choice.files], choice.identity
                    next_look = time.monotonic() + (len(sizes) - 1) / FILES_PER_S
                version = (choice, sizes)
                if version != opened or not pane:
                    pane, opened = choice.open(), version
                for task in tasks:
                    task(pane)
                page = self._read(pane)
            except OSError as error:
                page = Page(notice=f"cannot be read: {error.strerror}")
            refresh_s = max(REFRESH_S, min((time.thread_time() - began) * REFRESH_COSTS, 5.0))
            is_unfetched = time.monotonic() > self._fetched_at + UNFETCHED_S
            if (page != self._page or is_unfetched) and choice.identity == self._wanted[0].identity:
                self._page, changed_at = page, time.monotonic()
                self._on_change()
                # A page that no view fetches is off screen, so it is not read again until one does.
                while self._tasks.empty() and self._fetched_at < changed_at:
                    time.sleep(REFRESH_S / 10)

    def _read(self, pane: Pane) -> Page:
        top = None if self._top is None or self._top >= pane.end else self._top
        lines = pane.before(pane.end, self._height) if top is None else pane.after(top, self._height)
        truncated = isinstance(pane, FoldedPane) and pane.truncated
        notice = self._notice or ("only the end is folded; → shows each file whole" if truncated else "")
        share = lines[-1].end / pane.end if lines else 1.0
        return Page(tuple(lines), self._top is None, share, self._found, notice)
