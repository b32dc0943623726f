"""SIGTERM and SIGUSR1 inside a rank: the harness notes them, and the script's own handlers still run."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from harness.patching import Function, around
from harness.rank_config import RankMessage

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# Slurm signals every process of a step, so a rank gets each signal once more through its launcher.
DUPLICATE_S = 2.0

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
        self._duplicate_until: dict[int, float] = {}
        self._handlers: dict[int, Any] = dict.fromkeys(STOP_SIGNALS, signal.SIG_DFL)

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
        now = time.monotonic()
        handler = self._handlers[number]
        is_repeat = "SLURM_JOB_ID" in os.environ and now < self._duplicate_until.get(number, 0.0)
        if not is_repeat:
            self._duplicate_until[number] = now + DUPLICATE_S
        is_ignored = handler == signal.SIG_IGN and not self.is_deferred
        if self.is_held or is_ignored or (is_repeat and handler != signal.SIG_DFL):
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
