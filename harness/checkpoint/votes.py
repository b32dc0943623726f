"""How ranks agree on saving, restoring and stopping, without ever waiting for one whose script has ended."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, TypeVar

import torch.distributed as dist

from harness.context import RankContext
from harness.store.group import StoreGroup

T = TypeVar("T")

# Ranks vote this often, so that short steps do not pay for it each time.
VOTE_EVERY_S = 0.5
# And at least this often, since steps can turn slow.
MAX_STEPS_BETWEEN_VOTES = 20


class Left(Enum):
    """How a rank's script has ended."""

    SUCCEEDED = auto()
    FAILED = auto()


class Votes:
    """Rounds that all ranks go through in one order.

    A rank whose script ends answers the next round with `Left`. From then on each rank decides by itself.
    """

    def __init__(self, context: RankContext) -> None:
        self._context, self._round = context, 0
        self._left: Left | None = None

    @property
    def left(self) -> Left | None:
        """None until another rank is seen to have ended."""
        return self._left or (Left.SUCCEEDED if self._context.is_alone else None)

    def count(self, is_for: bool, decide: Callable[[int], T]) -> T:
        """The last rank to arrive decides for all, by the number of ranks in favour."""
        if self._enters():
            with self._waiting():
                result = self._group.all_reduce(f"count/{self._round}", is_for, decide)
            if self._completes(result):
                return result
        return decide(is_for)

    def exchange(self, value: Any, decide: Callable[[list[Any]], T]) -> T:
        """Rank 0 decides for all, by every rank's value."""
        if self._enters():
            with self._waiting():
                values, result = self._group.gather(f"value/{self._round}", value), None
            if values:
                result = next((each for each in values if isinstance(each, Left)), None) or decide(values)
            with self._waiting():
                result = self._group.broadcast(f"result/{self._round}", result)
            if self._completes(result):
                return result  # type: ignore[return-value]
        return decide([value])

    def leave(self, succeeded: bool) -> None:
        """This rank's script has ended. The next round may be of either kind."""
        if self._has_peers():
            self._left = Left.SUCCEEDED if succeeded else Left.FAILED
            with suppress(RuntimeError):  # The store is gone, and nobody waits at it.
                group = self._group_on(self._context.store)
                replace(group, rank=0).broadcast(f"count/{self._round}", self._left)
                if group.rank == 0:
                    group.broadcast(f"result/{self._round}", self._left)
                else:
                    group.gather(f"value/{self._round}", self._left)

    @cached_property
    def _group(self) -> StoreGroup:
        return self._group_on(self._context.connect_to_store())

    def _group_on(self, store: "dist.Store") -> StoreGroup:
        rank, store = self._context.config.rank, dist.PrefixStore("resume", store)
        return StoreGroup(store, rank.rank, rank.world_size, pickle.dumps, pickle.loads)

    def _has_peers(self) -> bool:
        return self._context.config.rank.world_size > 1 and self.left is None

    def _enters(self) -> bool:
        """Counts the round, so that a rank that waits for rank 0 elsewhere learns that it has gone on."""
        if has_peers := self._has_peers():
            self._context.votes_entered += threading.get_ident() == self._context.recorder.progress.thread
        return has_peers

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """So that a hang is not blamed on this rank."""
        progress = self._context.recorder.progress
        phase = progress.enter("sync")
        try:
            yield
        finally:
            progress.enter(phase)

    def _completes(self, result: object) -> bool:
        self._round += 1
        self._left = result if isinstance(result, Left) else None
        return self._left is None


@cache
def votes_of(context: RankContext) -> Votes:
    """One for each rank, which can leave before it has called `harness.resume`."""
    return Votes(context)


class StopVote:
    """The last rank to arrive decides for all, by its own clock, and sets the step of the next vote."""

    def __init__(self, votes: Votes, step: int) -> None:
        self._votes = votes
        self._step, self._time, self._next_step = step, time.monotonic(), step

    def take(self, step: int, is_signalled: bool, is_overdue: bool) -> tuple[bool, bool]:
        """Whether any rank has had a signal, and whether it is time to save."""
        now = time.monotonic()
        steps_per_s = (step - self._step) / max(now - self._time, 1e-6)
        gap = min(int(steps_per_s * VOTE_EVERY_S), MAX_STEPS_BETWEEN_VOTES)
        stop, is_overdue, gap = self._votes.count(is_signalled, lambda n: (n > 0, is_overdue, gap))
        self._step, self._time, self._next_step = step, now, step + gap
        return stop, is_overdue

    def is_due(self, step: int) -> bool:
        return step >= self._next_step
