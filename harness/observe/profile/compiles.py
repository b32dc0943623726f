"""Tells when torch.compile is at work, and which functions it has compiled more than once.

Uses torch's private `CompilationCallbackHandler` and `get_compilation_metrics`, both of `_dynamo`.
"""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from harness.patching import Function, around, probe

MODULE = "torch._dynamo.callback"
MAX_REASON_CHARS = 200


class CompileProbe:
    """`mark` is called before compiling begins, and before it ends."""

    def __init__(self, mark: Callable[[], object]) -> None:
        self._mark = mark
        self.is_installed = self._has_news = False
        self.depth = 0
        self._times: dict[tuple[str, int, str], int] = {}

    @probe("compile")
    def install(self) -> None:
        """Not as callbacks of the handler's, which `torch._dynamo.reset()` would remove."""
        if handler := getattr(sys.modules[MODULE], "CompilationCallbackHandler", None):
            self.is_installed = True
            around(handler, "run_start_callbacks")(partial(self._note, 1))
            around(handler, "run_end_callbacks")(partial(self._note, -1))

    def _note(self, change: int, original: Function, *args: Any) -> None:
        self._mark()
        self.depth, self._has_news = max(self.depth + change, 0), True
        original(*args)

    @probe("compile")
    def take(self) -> list[list[object]] | None:
        """For each function that was compiled again: its place, how often in all, and torch's reason."""
        has_news, self._has_news, news = self._has_news, False, {}
        for each in sys.modules["torch._dynamo.utils"].get_compilation_metrics() if has_news else ():
            place, times = (each.co_filename, each.co_firstlineno, each.co_name), (each.cache_size or 0) + 1
            if all(place) and times > self._times.get(place, 1):
                reason = str(getattr(each, "recompile_reason", None) or "").partition("\n")[0]
                reason = re.sub(r"^\d+/\d+: ", "", reason)  # The number of the graph whose guard failed.
                self._times[place], news[place] = times, [*place, times, reason[:MAX_REASON_CHARS] or None]
        return list(news.values()) or None
