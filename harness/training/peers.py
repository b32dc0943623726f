"""How ranks agree outside the gradient exchange.

Any line of a script may run on some ranks only, where a collective would hang. So these go through the
store, and a rank stops waiting once rank 0 is seen to have gone on without it.

Leans on `ProcessGroup._get_sequence_number_for_group`.
"""

import math
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from harness.context import Context
from harness.training import callers

T = TypeVar("T")

# Rank 0 says where it is once it has stayed there this long, so a job in full flow sends nothing.
STILL_S = 0.1
# Rank 0 may be waiting, in a way that the harness cannot see, for the rank that waits for it.
LEADER_PATIENCE_S = 300.0
# Ranks reach one line within seconds of each other, unless some never come.
MEETING_PATIENCE_S = 15.0
LONGEST_POLL_S = 0.05


class Peers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.rank, self.size = context.placement.rank, context.placement.world_size
        # Exchanges of weights or gradients that this rank has entered.
        self.exchanges = 0
        self._meeting = False
        self._visits: Counter[str] = Counter()
        self._visits_at = 0
        self._done = threading.Event()
        self._herald: threading.Thread | None = None

    def start(self) -> None:
        if self.rank == 0:
            self._context.store.set("leader", "0")
            self._herald = threading.Thread(target=self._announce, name="harness-herald", daemon=True)
            self._herald.start()

    def stop(self) -> None:
        self._done.set()
        if self._herald is not None:
            self._herald.join()
            self._herald = None
            self._context.store.set("leader", str(math.inf))

    def here(self) -> str:
        """A key that is equal on ranks which make the same call between the same two collectives."""
        position = self._position()
        if position != self._visits_at:
            self._visits, self._visits_at = Counter(), position
        place = f"{position}/{callers.site()}"
        self._visits[place] += 1
        return f"{place}/{self._visits[place]}"

    def follow(self, key: str, value: T) -> T:
        """Rank 0's value, or this rank's own if rank 0 does not come by. Rank 0 never waits."""
        if self.rank == 0:
            self._context.store.set(key, pickle.dumps(value))  # type: ignore[arg-type]
            return value
        return self._take(key) if self._leader_sets(key, LEADER_PATIENCE_S) else value

    def once(self, subject: str, action: Callable[[], T]) -> T:
        """Rank 0 acts for all, and the others return when it is done.

        A rank acts itself where rank 0 does not come by, or comes with another subject.
        """
        key = self.here()
        if self.rank == 0:
            self.follow(f"subject/{key}", subject)
            try:
                result = action()
            except BaseException:
                # Each rank then meets the error itself, so that all take the same path through the script.
                self.follow(f"result/{key}", [])
                raise
            return self.follow(f"result/{key}", [result])[0]
        if self._leader_sets(f"subject/{key}", LEADER_PATIENCE_S) and self._take(f"subject/{key}") == subject:
            self._until(lambda: self._context.store.check([f"result/{key}"]), math.inf)
            for result in self._take(f"result/{key}"):
                return result
        return action()

    def meet(self, key: str, value: T) -> list[T] | None:
        """Every rank's value. If one is too long in coming, None on all ranks, the late one included."""
        store = self._context.store
        keys = [f"{key}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
        self._meeting = True
        complete = self._until(lambda: store.check(keys), MEETING_PATIENCE_S)
        self._meeting = False
        if store.compare_set(f"{key}/outcome", "", str(complete)) != b"True":
            return None
        return [pickle.loads(value) for value in store.multi_get(keys)]

    def _take(self, key: str) -> Any:
        store = self._context.store
        value = pickle.loads(store.get(key))
        if store.add(f"{key}/read", 1) == self.size - 1:
            store.delete_key(key)
            store.delete_key(f"{key}/read")
        return value

    def _leader_sets(self, key: str, patience_s: float) -> bool:
        store, position = self._context.store, self._position()
        self._until(lambda: store.check([key]) or float(store.get("leader")) > position, patience_s)
        return store.check([key])

    def _until(self, condition: Callable[[], bool], patience_s: float) -> bool:
        progress, began = self._context.progress, time.monotonic()
        phase, progress.phase = progress.phase, "sync"
        while not (met := condition()) and (waited := time.monotonic() - began) < patience_s:
            time.sleep(min(LONGEST_POLL_S, 0.0002 + waited / 10))
        progress.phase = phase
        return met

    def _position(self) -> int:
        group = dist.group.WORLD
        return self.exchanges + (0 if group is None else sequence_number(group))

    def _announce(self) -> None:
        before = told = 0.0
        while not self._done.wait(STILL_S):
            now = self._position() + self._meeting / 2
            if now == before != told:
                self._context.store.set("leader", str(now))
                told = now
            before = now


def sequence_number(group: Any) -> int:
    """How many collectives this rank has entered in a group. Some backends keep no count."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0
