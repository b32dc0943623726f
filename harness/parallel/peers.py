"""Collectives for lines of a script that may run on some ranks only, where a process group would hang.

They go through the store, and a rank stops waiting once rank 0 is seen to have gone on without it.
"""

import math
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from harness import collectives, frames
from harness.context import RankContext
from harness.store.group import StoreGroup

T = TypeVar("T")

# A rank publishes its position once it has stayed there this long, so a job at full speed sends nothing.
PUBLISH_AFTER_S = 0.1
# Rank 0 may be waiting, in a way that the harness cannot see, for the rank that waits for it.
BROADCAST_TIMEOUT_S = 300.0
# Ranks reach one line within seconds of each other, unless some never come.
ALL_GATHER_TIMEOUT_S = 15.0
MAX_POLL_S = 0.05
POSITION_KEY = "position"


class Peers:
    """One rank's end. A rank's position is the number of collectives that it has entered."""

    def __init__(self, context: RankContext) -> None:
        self.rank, self.size = context.config.rank.rank, context.config.rank.world_size
        self._context, self._store, self.progress = context, context.store, context.recorder.progress
        self._group = StoreGroup(self._store, self.rank, self.size, pickle.dumps, pickle.loads)
        # The waits for all ranks that this rank has entered outside any process group.
        self.rounds = 0
        self._is_gathering = False
        self._visits: Counter[str] = Counter()
        self._visits_at = 0
        self._stopped = threading.Event()
        self._publisher = threading.Thread(target=self._publish, name="harness-position", daemon=True)

    def start(self) -> None:
        for name in (POSITION_KEY, "answer"):
            self._store.set(f"{name}/{self.rank}", "0")
        self._publisher.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._publisher.is_alive():
            self._publisher.join()

    def call_key(self) -> str:
        """A key that is equal on ranks which make the same call between the same two collectives."""
        position = self._position()
        if position != self._visits_at:
            self._visits, self._visits_at = Counter(), position
        key = f"{position}/{frames.call_site()}"
        self._visits[key] += 1
        return f"{key}/{self._visits[key]}"

    def broadcast(self, key: str, value: T, timeout_s: float = BROADCAST_TIMEOUT_S) -> T:
        """Rank 0's value, or this rank's own if rank 0 does not make this call. Rank 0 never waits."""
        return self._group.broadcast(key, value, lambda keys: self._wait_for(keys, timeout_s, True))

    def all_gather(self, key: str, value: T) -> list[T] | None:
        """Every rank's value. If one takes too long, None on all ranks, the late one included."""
        if self._context.is_alone:
            return None
        self._is_gathering = True
        values = self._group.all_gather(key, value, lambda keys: self._wait_for(keys, ALL_GATHER_TIMEOUT_S))
        # Or a position that was published during the wait would look like one beyond this rank's.
        self.rounds += values is not None
        self._is_gathering = False
        return values

    def run_on_rank0(self, subject: str, action: Callable[[], T]) -> T:
        """Rank 0 acts for all, and the others return when it is done.

        A rank acts itself if rank 0 does not make this call, or makes it with another subject.
        """
        key = self.call_key()
        results: list[T] = []
        if self.rank == 0:
            self.broadcast(f"subject/{key}", subject)
            try:
                results.append(action())
            finally:
                # With no result, each rank meets the error itself, so all take one path through the script.
                self.broadcast(f"result/{key}", results)
        elif self.broadcast(f"subject/{key}", None) == subject:
            results = self._group.broadcast(f"result/{key}", [], lambda keys: self._wait_for(keys, math.inf))
        return results[0] if results else action()

    def wait_for_others(self) -> bool:
        """On rank 0: True once all others wait for it. False if one has gone on, or takes too long."""
        call, began, position = self._store.add("call", 1), time.monotonic(), self._position()
        keys = [f"{name}/{rank}" for rank in range(1, self.size) for name in ("answer", POSITION_KEY)]
        while (waited := time.monotonic() - began) < ALL_GATHER_TIMEOUT_S:
            values = [float(value) for value in self._store.multi_get(keys)]
            absent = [at for answer, at in zip(values[::2], values[1::2], strict=True) if answer != call]
            if all(at >= position + 1 for at in absent):
                return not absent
            _pause(waited)
        return False

    def _wait_for(self, keys: list[str], timeout_s: float, only_from_rank0: bool = False) -> bool:
        began, position = time.monotonic(), self._position()
        phase = self.progress.enter("sync")
        while not self._store.check(keys) and (waited := time.monotonic() - began) < timeout_s:
            if only_from_rank0 and float(self._store.get(f"{POSITION_KEY}/0")) > position:
                break
            # The keys are checked again, since rank 0 may have set them just before its call.
            if (call := self._store.add("call", 0)) and not self._store.check(keys):
                self._store.set(f"answer/{self.rank}", str(call))
            _pause(waited)
        self.progress.enter(phase)
        return self._store.check(keys)

    def _position(self) -> int:
        groups = [*self._context.recorder.private_groups, dist.group.WORLD]
        entered = collectives.count(group for group in groups if group is not None) or 0
        return self.rounds + self._context.votes_entered + entered

    def _publish(self) -> None:
        before = published = 0.0
        while not self._stopped.wait(PUBLISH_AFTER_S):
            now = self._position() + self._is_gathering / 2
            if now == before != published:
                self._store.set(f"{POSITION_KEY}/{self.rank}", str(now))
                published = now
            before = now
        self._store.set(f"{POSITION_KEY}/{self.rank}", str(math.inf))


def _pause(waited_s: float) -> None:
    """Between two polls of the store, longer as the wait goes on."""
    time.sleep(min(MAX_POLL_S, 0.0002 + waited_s / 10))
