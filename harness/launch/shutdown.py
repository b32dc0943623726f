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
# A signal to stop can come from the terminal, and again from the outer launcher.
DUPLICATE_S = 0.5
# For a rank that would only die of them, these count as SIGTERM, after which it can save.
LIKE_SIGTERM = (signal.SIGHUP, signal.SIGQUIT)
STOPS = (signal.SIGTERM, signal.SIGINT)


class Shutdown:
    """Keeps the deadlines of the ranks in `running`, a list that it shares with the attempt."""

    def __init__(self, running: list[RankChild], clock: Clock, grace_s: float, is_lone: bool) -> None:
        self._running, self._clock, self._grace_s, self._is_lone = running, clock, grace_s, is_lone
        self._signalled_at: dict[int, float] = {}
        self._terminate_at = self.kill_at = math.inf

    @property
    def was_requested(self) -> bool:
        """Whether a signal has told the job to stop. Another that it trained on past does not count."""
        return any(
            number in STOPS or self._clock.now - at <= self._grace_s + KILL_AFTER_S
            for number, at in self._signalled_at.items()
        )

    def forward(self, number: int, have_it: bool = False) -> bool:
        """Sends it on, unless the ranks `have_it` already. False for a duplicate, which is dropped."""
        if number in LIKE_SIGTERM and not any(rank.survives(number) for rank in self._running):
            number = signal.SIGTERM
        if number in STOPS and self._clock.now - self._signalled_at.get(number, -math.inf) < DUPLICATE_S:
            return False
        self.kill_at = min(self.kill_at, self._clock.now + self._time_allowed(number, have_it))
        self._signalled_at[number] = self._clock.now
        for rank in () if have_it else self._running:
            rank.process.send_signal(number)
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

    def _time_allowed(self, number: int, is_schedulers: bool) -> float:
        received = {message for rank in self._running for message in list(rank.received)}
        if number == signal.SIGINT:
            # Someone who presses Ctrl-C does not want to wait long for ranks that are in a collective.
            allowed_s = self._grace_s if self._is_lone or is_schedulers else KILL_AFTER_S
            return 0.0 if number in self._signalled_at else allowed_s
        if RankMessage.SAVES_ON_SIGNAL in received and number in (signal.SIGTERM, signal.SIGUSR1):
            return self._grace_s
        if number != signal.SIGTERM:
            return math.inf  # A script's own handler may save and train on.
        return self._grace_s if RankMessage.HANDLES_SIGTERM in received else min(KILL_AFTER_S, self._grace_s)
