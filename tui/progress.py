"""A line on the terminal that shows how far a long read has got, for the commands that print."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from dmon import words
from dmon.catalog import Progress
from tui.process import moves_cursor
from tui.text.escapes import plain

# A read that ends sooner shows nothing.
SHOWN_AFTER_S, REDRAW_S = 2.0, 0.25
_ERASE = b"\r\x1b[K"


class ProgressLine(Progress):
    """Draws on standard error from a thread, so that the reading need not stop for it."""

    def __init__(self) -> None:
        self._describe: Callable[[], str] = str
        self._drawing: tuple[threading.Thread, threading.Event] | None = None

    def show(self, describe: Callable[[], str]) -> None:
        self._describe = describe
        if self._drawing is None and moves_cursor(sys.stderr):
            hidden = threading.Event()
            thread = threading.Thread(target=self._draw, args=(hidden,), name="progress", daemon=True)
            self._drawing = thread, hidden
            thread.start()

    def hide(self) -> None:
        if self._drawing:
            (thread, hidden), self._drawing, self._describe = self._drawing, None, str
            hidden.set()
            thread.join()

    def _draw(self, hidden: threading.Event) -> None:
        shown = ""
        # The terminal may have hung up, or not be this process's own.
        with suppress(OSError):
            while not hidden.wait(REDRAW_S if shown else SHOWN_AFTER_S):
                # A command in the background must not draw over the prompt.
                if os.tcgetpgrp(2) == os.getpgrp() and (text := self._describe()) not in (shown, ""):
                    width = os.get_terminal_size(2).columns or 80
                    # Each character then takes one cell, so the line never wraps.
                    line = words.cut(plain(text), width - 1).replace("…", "~").encode("ascii", "replace")
                    os.write(2, _ERASE + line)
                    shown = text
            os.write(2, _ERASE if shown else b"")
