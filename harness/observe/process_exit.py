"""Learns how an attached process ends, where no launcher runs the script or waits for it."""

import atexit
import builtins
import dis
import faulthandler
import linecache
import os
import re
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from harness import frames
from harness.patching import Function, around, before_os_exit, probe, unless_forked


class ExitProbe:
    """Calls `on_end` once, with the status, the exit code, the signal's name and the error."""

    def __init__(self, on_end: Callable[[str, int | None, str | None, BaseException | None], None]) -> None:
        self._on_end, self._lock, self._has_ended = on_end, threading.RLock(), False
        self._code: int | None = None
        self._error: BaseException | None = None
        self._signal: signal.Signals | None = None

    @probe("exit")
    def install(self) -> None:
        self._listen()
        self._outermost = list(frames.frames_of(threading.main_thread().ident))[-1]
        atexit.register(unless_forked(self._at_exit))
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            around(owner, name)(self._exit)
        before_os_exit(self._end)
        around(traceback, "print_exc")(self._print_exc)
        self.watch_callers()

    @probe("exit")
    def watch_callers(self) -> None:
        """Patching misses `raise SystemExit(main())`, and a `sys.exit(main())` that is already under way."""
        for callee, caller in pairwise(frames.frames_of(threading.main_thread().ident)):
            line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
            if re.search(r"\b(exit|SystemExit)\(", line):
                from harness.observe import exit_tracing

                exit_tracing.watch(callee, caller, lambda code: self._exit(lambda _: None, code))

    def _exit(self, original: Function, code: object = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self._code = (code or 0) % 256 if code is None or isinstance(code, int) else 1
            # `mp.spawn` exits from the handler of the script's exception.
            self._error = self._error or (SystemExit(code) if isinstance(code, str) else sys.exc_info()[1])
        original(code)

    def _print_exc(self, original: Function, *args: Any, **kwargs: Any) -> None:
        """This is all that `multiprocessing` does with the exception that ends a child."""
        if next(frames.callers()).f_code.co_name == "_bootstrap":
            self._error = sys.exc_info()[1]
        original(*args, **kwargs)

    def _at_exit(self) -> None:
        """The code stays unknown if a SystemExit was raised unseen, since Python tells it to nobody."""
        if any("/multiprocessing/" in frame.f_code.co_filename for frame in islice(frames.callers(), 1)):
            return  # From Python 3.12.4, a forked child runs this before the `os._exit` that has its code.
        frame, uncaught = self._outermost, getattr(sys, "last_value", None)
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            self._code = 0
        elif isinstance(uncaught, KeyboardInterrupt):
            self._code, self._signal = 128 + signal.SIGINT, signal.SIGINT
        elif uncaught is not None:
            self._code, self._error = 1, uncaught
        # A spawned rank gets a second Ctrl-C when its parent ends.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._end(self._code)
        signal.signal(signal.SIGINT, handler or signal.SIG_DFL)

    @probe("exit")
    def _end(self, code: int | None) -> None:
        with self._lock:
            self._read_handled_signals()
            if not self._has_ended:
                self._has_ended = True
                status = "stopped" if self._signal or code is None else "failed" if code else "finished"
                error = self._error if status == "failed" else None
                self._on_end(status, code, self._signal.name if self._signal else None, error)

    def _listen(self) -> None:
        """Sets no handler of Python's, which the script would see, and which cannot run in a collective."""
        (self._handled, wakeup), (self._unhandled, dump) = os.pipe(), os.pipe()
        for fd in (self._handled, wakeup, dump):
            os.set_blocking(fd, False)
        # Python writes here each signal that has a handler, as Ctrl-C has. `mp.spawn` then exits with 0.
        with suppress(ValueError):  # Not on the main thread.
            if (previous := signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(previous)
            else:
                os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        # faulthandler's handler is in C, and gives way to any that the script sets later.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, dump, all_threads=False)
            os.register_at_fork(after_in_child=_restore_sigterm)
        threading.Thread(target=self._wait_for_sigterm, name="harness-signal", daemon=True).start()

    def _read_handled_signals(self) -> None:
        with self._lock, suppress(BlockingIOError):
            for number in {signal.SIGINT, signal.SIGTERM}.intersection(os.read(self._handled, 1 << 16)):
                self._signal = signal.Signals(number)

    def _wait_for_sigterm(self) -> None:
        poller = select.poll()
        poller.register(self._handled)
        poller.register(self._unhandled)
        while self._unhandled not in dict(poller.poll()):
            self._read_handled_signals()
        with self._lock:
            self._signal = signal.SIGTERM
            self._end(None)
            faulthandler.unregister(signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)


def _restore_sigterm() -> None:
    """In a forked child. Unregistering also removes a handler that the script has set since."""
    faulthandler.unregister(signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
