"""The signals that a launcher catches, to pass them on to its ranks."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness.rank_config import STACK_SIGNAL

# They cannot be caught, or are about the launcher's own faults, pipes, files, terminal and children.
OWN_NAMES = "KILL STOP SEGV BUS FPE ILL TRAP SYS PIPE XFSZ TTIN TTOU CHLD"
NOT_FORWARDED = {STACK_SIGNAL, *(signal.Signals[f"SIG{name}"] for name in OWN_NAMES.split())}
# These end no process that has no handler for them.
HARMLESS = {signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT, signal.SIGURG}
# A shell ignores the first two for what it starts with `&`, yet `kill` must stop such a job.
ALWAYS_CAUGHT = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
# A scheduler signals a job's processes one after the other, and gets this long to reach the ranks.
SWEEP_S = 0.1


class SignalQueue(list[int]):
    """Queued, never raised: an exception could come between starting a rank and remembering it."""

    def __init__(self) -> None:
        super().__init__()
        forwarded = signal.valid_signals() - NOT_FORWARDED
        ignored = {number for number in forwarded if signal.getsignal(number) == signal.SIG_IGN}  # nohup
        self.harmless = (HARMLESS | ignored) & forwarded - ALWAYS_CAUGHT
        for number in forwarded - self.harmless:
            signal.signal(number, self._put)

    def take(self) -> Iterator[int]:
        """Only those that have come so far, so that a stream of signals cannot hold up the caller."""
        if count := len(self):
            time.sleep(SWEEP_S)
        yield from (self.pop(0) for _ in range(count) if self)

    @contextmanager
    def all_caught(self) -> Iterator[None]:
        """Adds the harmless ones. Until then they interrupt no wait, and ranks inherit an ignore."""
        previous = {number: signal.signal(number, self._put) for number in self.harmless}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
                while number in self:
                    self.remove(number)

    def suspend(self) -> None:
        """Stop this process, as Ctrl-Z does, until a SIGCONT, which is then not passed on."""
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        if signal.SIGCONT not in self:
            signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._put)
        # Another thread may take the signal, and be the last to run again.
        deadline = time.monotonic() + 1
        while signal.SIGCONT not in self and time.monotonic() < deadline:
            time.sleep(0.01)
        if signal.SIGCONT in self:
            self.remove(signal.SIGCONT)

    def _put(self, number: int, _: object) -> None:
        self.append(number)


def name_of(number: int) -> str:
    """Real-time signals have none of their own."""
    return next((each.name for each in signal.Signals if each == number), f"SIG{number}")
