"""Learns the code of a `sys.exit(main())`, by tracing that line for a moment once `main()` has returned."""

import sys
import threading
import weakref
from collections.abc import Callable
from itertools import count
from types import FrameType
from typing import Any

# Far more than lie between the return of `main()` and the exit, and too few to slow a script that goes on.
MAX_TRACE_EVENTS = 1000


def watch(callee: FrameType, caller: FrameType, on_exit: Callable[[object], None]) -> None:
    """The callee's return frees its `f_trace`, which starts the tracing."""
    if callee.f_trace is None:
        callee.f_trace = lambda *_: None
        weakref.finalize(callee.f_trace, _trace, caller, on_exit).atexit = False


def _trace(caller: FrameType, on_exit: Callable[[object], None]) -> None:
    events = count()

    def trace(frame: FrameType, event: str, argument: Any) -> None:
        if event == "exception" and isinstance(argument[1], SystemExit):
            on_exit(argument[1].code)
        if next(events) > MAX_TRACE_EVENTS and sys.gettrace() is trace:
            sys.settrace(None)

    if sys.gettrace() is None and threading.current_thread() is threading.main_thread():
        caller.f_trace = trace
        sys.settrace(trace)
