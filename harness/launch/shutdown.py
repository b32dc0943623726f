"""Forwards signals to a launcher's ranks, and escalates from SIGTERM to SIGKILL."""

import math
import signal

from harness.errors import notify
from harness.launch.clock import Clock
from harness.launch.rank_process import RankChild
from harness.rank_config import RankMessage

# From SIGTERM or Ctrl-C to SIGKILL, for ranks that are not expected to save anything.
KILL_AFTER_S = 8.0
# After SIGKILL. A process stuck in a driver cannot be killed, and must not hold the launcher too.
ABANDON_AFTER_S = 30.0
# One signal can come from the terminal, and again from the outer launcher.
DUPLICATE_S = 0.5


class Shutdown:
    """Keeps the deadlines of the ranks in `running`, a list that it shares with the attempt."""

    def __init__(self, running: list[RankChild], clock: Clock, grace_s: float, is_lone: bool) -> None:
        self._running, self._clock, self._grace_s, self._is_lone = running, clock, grace_s, is_lone
        self._signalled_at: dict[signal.Signals, float] = {}
        self._terminate_at = self.kill_at = math.inf

    @property
    def was_requested(self) -> bool:
        """Whether a signal has told the job to stop. A SIGUSR1 that it trained on past does not count."""
        return any(
            number != signal.SIGUSR1 or self._clock.now - at <= self._grace_s + KILL_AFTER_S
            for number, at in self._signalled_at.items()
        )

    def forward(self, number: signal.Signals) -> bool:
        """False for a duplicate, which is dropped."""
        if self._clock.now - self._signalled_at.get(number, -math.inf) < DUPLICATE_S:
            return False
        self.kill_at = min(self.kill_at, self._clock.now + self._time_allowed(number))
        self._signalled_at[number] = self._clock.now
        for rank in self._running:
            rank.process.send_signal(signal.SIGTERM if number in (signal.SIGHUP, signal.SIGQUIT) else number)
        return True

    def begin(self, terminate: bool, with_grace: bool) -> float:
        """Returns the time by which the ranks of all launchers are gone or abandoned."""
        if terminate:
            self._terminate_at = self._clock.now
        deadline = self._clock.now + (self._grace_s if with_grace else KILL_AFTER_S)
        self.kill_at = min(self.kill_at, deadline)
        return deadline + ABANDON_AFTER_S

    def enforce(self, may_terminate: bool = True) -> None:
        now = self._clock.now
        if now >= self._terminate_at and may_terminate:
            self._terminate_at = math.inf
            for rank in self._running:
                if rank.code is None:
                    rank.end(signal.SIGTERM)
        if now >= self.kill_at:
            self.kill()
        if now >= self.kill_at + ABANDON_AFTER_S and self._running:
            notify(f"rank {self._running[0].number} does not die of SIGKILL; its node may need a reboot")
            self._running.clear()

    def kill(self) -> None:
        for rank in self._running:
            rank.end(signal.SIGKILL)

    def _time_allowed(self, number: signal.Signals) -> float:
        received = {message for rank in self._running for message in list(rank.received)}
        if number == signal.SIGINT:
            is_second = number in self._signalled_at
            return 0.0 if is_second else self._grace_s if self._is_lone else KILL_AFTER_S
        if RankMessage.SAVES_ON_SIGNAL in received:
            return self._grace_s
        if number == signal.SIGUSR1:
            return math.inf  # A script's own handler may save and train on.
        return self._grace_s if RankMessage.HANDLES_SIGTERM in received else min(KILL_AFTER_S, self._grace_s)
