"""SIGTERM and SIGUSR1 inside a rank: the harness hears them, and the script's own handlers still run."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from harness.link import Note

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# Slurm signals every process of a step, so a rank hears each signal once more through its launcher.
ECHO_S = 2.0

_set_handler, _get_handler = signal.signal, signal.getsignal


class Signals:
    def __init__(self, tell: Callable[[Note], None]) -> None:
        self.received: signal.Signals | None = None
        # Set while the log's last lines are written, which a second signal must not cut short.
        self.is_held = False
        self._tell = tell
        self.is_deferred = False
        self._heard_at: dict[int, float] = {}
        self._handlers: dict[int, Any] = dict.fromkeys(STOP_SIGNALS, signal.SIG_DFL)
        self._before_dying: Callable[[], None] = lambda: None

    def install(self, before_dying: Callable[[], None]) -> None:
        """Patches `signal.signal`, or a script's handler would push the harness's out."""
        self._before_dying = before_dying
        for number in STOP_SIGNALS:
            _set_handler(number, self._dispatch)
        signal.signal, signal.getsignal = self._signal, self._getsignal  # type: ignore[assignment]
        os.register_at_fork(after_in_child=self._leave_child)

    def defer(self) -> None:
        """From now on only note a signal in `received`: the caller ends the process once it has saved."""
        self.is_deferred = True
        self._tell(Note.RESUMES)

    def _signal(self, number: int, handler: Any) -> Any:
        if number not in self._handlers or threading.current_thread() is not threading.main_thread():
            return _set_handler(number, handler)
        if number == signal.SIGTERM and callable(handler):
            self._tell(Note.HANDLES)
        previous, self._handlers[number] = self._handlers[number], handler
        return previous

    def _getsignal(self, number: int) -> Any:
        return self._handlers[number] if number in self._handlers else _get_handler(number)

    def _dispatch(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if "SLURM_JOB_ID" in os.environ and now - self._heard_at.get(number, -ECHO_S) < ECHO_S:
            is_echo = self._handlers[number] != signal.SIG_DFL
        else:
            is_echo, self._heard_at[number] = False, now
        handler = self._handlers[number]
        if is_echo or self.is_held or (handler == signal.SIG_IGN and not self.is_deferred):
            return
        self.received = signal.Signals(number)
        if callable(handler):
            handler(number, frame)
        elif not self.is_deferred:
            self._before_dying()
            die_of(number)

    def _leave_child(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            _set_handler(number, handler)
        if self.is_deferred and handlers:
            # A loader's worker that died of Slurm's signal would take the rank down before it has saved.
            _set_handler(signal.SIGUSR1, signal.SIG_IGN)
            if sys.platform == "linux":
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
                threading.Thread(target=_obey_only_parent, args=[os.getppid()], daemon=True).start()


def _obey_only_parent(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)


def die_of(number: int) -> None:
    """End as a process without a handler would, so that its parent sees the signal."""
    _set_handler(number, signal.SIG_DFL)
    signal.raise_signal(number)
