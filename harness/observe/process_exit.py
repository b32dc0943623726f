"""Learns how an attached process ends, where no launcher runs the script or waits for it."""

import atexit
import builtins
import dis
import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from harness import frames
from harness.patching import Function, around, probe, unless_forked


class ExitProbe:
    """Calls `on_end` once, with the status, the exit code, the signal's name and the error."""

    def __init__(self, on_end: Callable[[str, int | None, str | None, BaseException | None], None]) -> None:
        self._on_end = on_end
        self._code: int | None = None
        self._error: BaseException | None = None
        self._signal: signal.Signals | None = None
        self._lock, self._has_ended = threading.RLock(), False

    @probe("exit")
    def install(self) -> None:
        main = sys._current_frames()[threading.main_thread().ident or 0]
        *_, (self._outermost, _) = traceback.walk_stack(main)
        atexit.register(unless_forked(self._at_exit))
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(owner, name):
                around(owner, name)(self._exit)
        around(os, "_exit")(self._exit_at_once)
        around(traceback, "print_exc")(self._print_exc)
        # A Python handler would not run while the main thread waits in a collective, and the script would
        # see it. faulthandler's is in C, and gives way to any that the script sets later.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._listen(signal.SIGTERM)
        # `mp.spawn` turns a KeyboardInterrupt into exit code 0.
        self._listen(signal.SIGINT)

    def _exit(self, original: Function, code: object = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self._code = (code or 0) % 256 if code is None or isinstance(code, int) else 1
            # `mp.spawn` exits from the handler of the script's exception.
            self._error = self._error or sys.exc_info()[1]
        original(code)

    def _exit_at_once(self, original: Function, status: int) -> None:
        try:
            self._end(status % 256)
        finally:
            original(status)

    def _print_exc(self, original: Function, *args: Any, **kwargs: Any) -> None:
        """This is all that `multiprocessing` does with the exception that ends a child."""
        if next(frames.callers()).f_code.co_name == "_bootstrap":
            self._error = sys.exc_info()[1]
        original(*args, **kwargs)

    def _at_exit(self) -> None:
        """Python tells nobody the code of a bare `raise SystemExit(n)`, so that one stays unknown."""
        frame, uncaught = self._outermost, getattr(sys, "last_value", None)
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            self._code = 0
        elif isinstance(uncaught, KeyboardInterrupt):
            self._code, self._signal = 128 + signal.SIGINT, signal.SIGINT
        elif uncaught is not None:
            self._code, self._error = 1, uncaught
        self._end(self._code)

    @probe("exit")
    def _end(self, code: int | None) -> None:
        with self._lock:
            if not self._has_ended:
                self._has_ended = True
                status = "stopped" if self._signal or code is None else "failed" if code else "finished"
                has_error = status == "failed" and isinstance(self._error, Exception)
                name = self._signal.name if self._signal else None
                self._on_end(status, code, name, self._error if has_error else None)

    def _listen(self, number: signal.Signals) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        faulthandler.register(number, writer, all_threads=False, chain=number != signal.SIGTERM)
        os.register_at_fork(after_in_child=lambda: faulthandler.unregister(number))

        def wait() -> None:
            with suppress(OSError):
                os.read(reader, 1)
                self._signal = number
                if number == signal.SIGTERM:
                    with self._lock:
                        self._end(None)
                        faulthandler.unregister(number)
                        os.kill(os.getpid(), number)

        threading.Thread(target=wait, name="harness-signal", daemon=True).start()
