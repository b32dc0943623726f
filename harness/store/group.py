"""Collectives over a key-value store.

Each is matched by its key and not by its order, so one that only some members call blocks no other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
# Waits for keys to be set, and returns False if it gives up. Without one, a read waits for its key.
Wait = Callable[[list[str]], bool]

# TCPStore refuses values of 8 MiB.
PIECE_BYTES = 4 << 20
# One counter holds both a sum and the number of members that have added to it.
MAX_MEMBERS = 1 << 32


@dataclass(frozen=True)
class StoreGroup:
    """One member's end of a group of launchers or ranks. A value's last reader deletes it."""

    store: Any
    rank: int
    size: int
    dumps: Callable[[Any], bytes]
    loads: Callable[[bytes], Any]

    def broadcast(self, key: str, value: T, wait: Wait | None = None) -> T:
        """Member 0's value, or this member's own if `wait` gives up. Member 0 does not wait."""
        if self.rank > 0:
            return self._receive(key, self.size - 1) if wait is None or wait([key]) else value
        if self.size > 1:
            self._send(key, value)
        return value

    def gather(self, key: str, value: T) -> list[T]:
        """Every member's value on member 0. The others get an empty list, and do not wait."""
        self._send(f"{key}/{self.rank}", value)
        return [self._receive(f"{key}/{rank}", 1) for rank in range(self.size) if self.rank == 0]

    def all_gather(self, key: str, value: T, wait: Wait) -> list[T] | None:
        """Every member's small value. If one gives up waiting, None on all, the late one included."""
        self.store.set(f"{key}/{self.rank}", self.dumps(value))
        keys = [f"{key}/{rank}" for rank in range(self.size)]
        if self.store.compare_set(f"{key}/complete", "", str(wait(keys))) != b"True":
            return None
        return [self.loads(bytes(data)) for data in self.store.multi_get(keys)]

    def all_reduce(self, key: str, amount: int, then: Callable[[int], T]) -> T:
        """Sum the members' amounts. The last to arrive calls `then` with the sum, and all get its result."""
        total, arrived = divmod(self.store.add(f"{key}/sum", amount * MAX_MEMBERS + 1), MAX_MEMBERS)
        if arrived == self.size:
            self.store.delete_key(f"{key}/sum")
            self._send(key, then(total))
        return self._receive(key, self.size)  # type: ignore[no-any-return]

    def _send(self, key: str, value: object) -> None:
        data = self.dumps(value)
        starts = range(PIECE_BYTES, len(data), PIECE_BYTES)
        for number, start in enumerate(starts):
            self.store.set(f"{key}/piece/{number}", data[start : start + PIECE_BYTES])
        self.store.set(key, b"%d " % len(starts) + data[:PIECE_BYTES])

    def _receive(self, key: str, readers: int) -> Any:
        count, _, first = self.store.get(key).partition(b" ")
        rest = [f"{key}/piece/{number}" for number in range(int(count))]
        data = b"".join([first, *map(self.store.get, rest)])
        if self.store.add(f"{key}/read", 1) == readers:
            for used in (key, f"{key}/read", *rest):
                self.store.delete_key(used)
        return self.loads(data)
