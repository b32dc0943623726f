"""SIGTERM and SIGUSR1 inside a rank: the harness notes them, and the script's own handlers still run."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from harness.patching import Function, around
from harness.rank_config import RankMessage

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

set_handler = signal.signal


class StopSignals:
    """Owns the process's handlers for the two signals, and calls those that the script has set."""

    def __init__(self, send: Callable[[RankMessage], None], before_dying: Callable[[], None]) -> None:
        self.received: signal.Signals | None = None
        # Set while the log's last lines are written, which a second signal must not cut short.
        self.is_held = False
        # `harness.resume` takes signals over, and obeys one that has reached any rank.
        self.is_deferred = self.is_obeyed = False
        self._send, self._before_dying = send, before_dying
        self._handlers: dict[int, Any] = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def install(self) -> None:
        """Patches `signal.signal`, or a script's handler would replace the harness's."""
        for number in STOP_SIGNALS:
            set_handler(number, self._dispatch)
        around(signal, "signal")(self._signal)
        around(signal, "getsignal")(lambda original, number: self._handlers.get(number, original(number)))
        os.register_at_fork(after_in_child=self._reset_in_child)

    def defer(self) -> None:
        """From now on only note a signal in `received`: the caller ends the process once it has saved."""
        self.is_deferred = True
        self._send(RankMessage.SAVES_ON_SIGNAL)

    def _signal(self, original: Function, number: int, handler: Any) -> Any:
        if number not in self._handlers or threading.current_thread() is not threading.main_thread():
            return original(number, handler)
        if number == signal.SIGTERM and callable(handler):
            self._send(RankMessage.HANDLES_SIGTERM)
        previous, self._handlers[number] = self._handlers[number], handler
        return previous

    def _dispatch(self, number: int, frame: FrameType | None) -> None:
        handler = self._handlers[number]
        if self.is_held or (handler == signal.SIG_IGN and not self.is_deferred):
            return
        self.received = signal.Signals(number)
        if callable(handler):
            handler(number, frame)
        elif not self.is_deferred:
            self._before_dying()
            die_of(number)

    def _reset_in_child(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            set_handler(number, handler)


def die_of(number: int) -> None:
    """End as a process without a handler would, so that its parent sees the signal."""
    set_handler(number, signal.SIG_DFL)
    signal.raise_signal(number)
