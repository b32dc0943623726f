"""Logs the stacks of ranks that cannot log their own, and of all ranks when a hang ends the attempt."""

import time
from collections.abc import Callable

from harness.launch.clock import Clock
from harness.launch.process_state import ANSWER_S, STALL_S
from harness.launch.rank_process import RankChild


class StackDumps:
    """Asks ranks for their stacks, and after a moment writes their `stall` or `hang` records."""

    def __init__(self, clock: Clock, log: Callable[..., None]) -> None:
        self._clock, self._log = clock, log
        self.awaited: list[RankChild] = []
        self._asked_at = 0.0

    def request(self, ranks: list[RankChild]) -> None:
        self.awaited, self._asked_at = [rank for rank in ranks if rank.code is None], self._clock.now
        for rank in self.awaited:
            rank.request_stack()

    def poll(self, running: list[RankChild], is_ending: bool) -> None:
        waited_s = self._clock.now - self._asked_at
        if self.awaited and waited_s >= ANSWER_S:
            for rank in self.awaited:
                stack = rank.stack()
                silent_s = round(max(time.monotonic() - rank.heard_at, 0.0), 1)
                fields = {"rank": rank.number, "state": rank.state(), "stack": stack, "silent_s": silent_s}
                self._log("hang" if is_ending else "stall", **fields)
                if is_ending and stack:
                    rank.output.keep(f"harness: the job hung with this rank at:\n{stack}".encode())
            self.awaited = []
        elif waited_s >= STALL_S and not is_ending:
            self.request([rank for rank in running if rank.heard_at < time.monotonic() - STALL_S])
