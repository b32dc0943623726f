"""Fetches pages of output on a thread of its own, so that a slow file system never holds up a key."""

import queue
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from dmon.output import FilePane, FoldedPane, OutputFile, OutputLine

Pane: TypeAlias = FilePane | FoldedPane

# A page is read again after this many seconds, or after this many times what reading it cost.
FRESH_S, FRESH_COSTS = 0.5, 20


@dataclass(frozen=True)
class Choice:
    """Some of a run's output."""

    label: str
    files: tuple[OutputFile, ...]
    only_rank: int | None = None
    folded: bool = False

    @property
    def identity(self) -> object:
        """The same while a replay moves the files' ends."""
        return [file.path for file in self.files], self.only_rank, self.folded


@dataclass(frozen=True)
class Page:
    lines: tuple[OutputLine, ...] = ()
    following: bool = True
    # How far into the output it ends, and the start of the line that a search or a jump found.
    share: float = 1.0
    found: int | None = None
    remark: str = ""


class Pager:
    def __init__(self, changed: Callable[[], object]) -> None:
        self._changed = changed
        self._orders: queue.Queue[Callable[[Pane], None] | None] = queue.Queue()
        self._wanted: tuple[Choice, int] | None = None
        self._page: Page | None = None
        self._thread: threading.Thread | None = None
        self._asked = 0.0
        # From here on, the thread's own. With no top, the page follows the end.
        self._top: int | None = None
        self._found: int | None = None
        self._remark = ""
        self._height = 1

    def page(self, choice: Choice, height: int) -> Page | None:
        """What was last read, or None before that. The pager reads on while this is called."""
        before, self._wanted, self._asked = self._wanted, (choice, max(height, 1)), time.monotonic()
        if before != self._wanted:
            if before and before[0].identity != choice.identity:
                self._page = None
                self._orders.put(lambda pane: self._go(None))
            self._orders.put(None)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="pager", daemon=True)
            self._thread.start()
        return self._page

    def scroll(self, by: int) -> None:
        def order(pane: Pane) -> None:
            last_page = pane.before(pane.end, self._height)
            last_top = last_page[0].start if last_page else 0
            top = last_top if self._top is None else self._top
            lines = pane.before(top, -by)[:1] if by < 0 else pane.after(top, by + 1)[-1:]
            top = lines[0].start if lines else top
            self._top, self._remark = (None if by > 0 and top >= last_top else top), ""

        self._orders.put(order)

    def to_start(self) -> None:
        self._orders.put(lambda pane: self._go(0))

    def to_end(self) -> None:
        self._orders.put(lambda pane: self._go(None))

    def to_line(self, number: int) -> None:
        self._orders.put(
            lambda pane: self._show(pane, pane.start_of_line(number)) if isinstance(pane, FilePane) else None
        )

    def search(
        self, pattern: re.Pattern[bytes], missing: str, backwards: bool = False, anew: bool = False
    ) -> None:
        """From the last match, or with `anew` from the start, and round the end if need be."""

        def order(pane: Pane) -> None:
            last = None if anew else self._found
            position = (
                0 if last is None else last if backwards else next((x.end for x in pane.after(last, 1)), 0)
            )
            found = pane.find(pattern, position, backwards)
            if found is None and (position or backwards):
                found = pane.find(pattern, pane.end if backwards else 0, backwards)
            if found is None:
                self._found, self._remark = None, missing
            else:
                self._show(pane, found)

        self._orders.put(order)

    def _go(self, top: int | None) -> None:
        self._top, self._found, self._remark = top, None, ""

    def _show(self, pane: Pane, start: int) -> None:
        self._go(next((line.start for line in pane.before(start, self._height // 4)), start))
        self._found = start

    def _serve(self) -> None:
        pane: Pane | None = None
        opened, rest_s = None, FRESH_S
        while True:
            try:
                orders = [self._orders.get(timeout=rest_s)]
            except queue.Empty:
                orders = []
            while not self._orders.empty():
                orders.append(self._orders.get())
            assert self._wanted
            choice, self._height = wanted = self._wanted
            began = time.thread_time()
            try:
                if (
                    state := (choice, [file.path.stat().st_size for file in choice.files])
                ) != opened or not pane:
                    pane = (
                        FoldedPane(choice.files)
                        if choice.folded
                        else FilePane(choice.files[0], choice.only_rank)
                    )
                    opened = state
                for order in filter(None, orders):
                    order(pane)
                page = self._read(pane)
            except OSError as error:
                page = Page(remark=f"cannot be read: {error.strerror}")
            rest_s = max(FRESH_S, min((time.thread_time() - began) * FRESH_COSTS, 5.0))
            if page != self._page and wanted[0].identity == self._wanted[0].identity:
                self._page, shown = page, time.monotonic()
                self._changed()
                # A page that nobody comes to fetch is no longer on screen, and is not read again until it is.
                while self._orders.empty() and self._asked < shown:
                    time.sleep(FRESH_S / 10)

    def _read(self, pane: Pane) -> Page:
        top = None if self._top is None or self._top >= pane.end else self._top
        lines = pane.before(pane.end, self._height) if top is None else pane.after(top, self._height)
        cut = isinstance(pane, FoldedPane) and pane.truncated
        remark = self._remark or ("only the end is folded; → shows each file whole" if cut else "")
        share = lines[-1].end / pane.end if lines else 1.0
        return Page(tuple(lines), self._top is None, share, self._found, remark)
