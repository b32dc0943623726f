"""How ranks agree, between two steps, on saving a checkpoint and on stopping after a signal."""

import pickle
import time
from dataclasses import replace

from harness.store.group import StoreGroup

# Ranks vote this often, so that short steps do not pay for it each time.
VOTE_EVERY_S = 0.5
# And at least this often, since steps can turn slow.
MAX_STEPS_BETWEEN_VOTES = 20


class StopVote:
    """The last rank to arrive decides for all, by its own clock, and sets the step of the next vote."""

    def __init__(self, group: StoreGroup, step: int) -> None:
        self._group = replace(group, dumps=pickle.dumps, loads=pickle.loads)
        self._step, self._time, self._next_step = step, time.monotonic(), step

    def take(self, step: int, is_signalled: bool, is_due: bool) -> tuple[bool, bool]:
        """Whether any rank has had a signal, and whether it is time to save."""
        if step < self._next_step:
            return False, False
        now = time.monotonic()
        steps_per_s = (step - self._step) / max(now - self._time, 1e-6)
        gap = min(int(steps_per_s * VOTE_EVERY_S), MAX_STEPS_BETWEEN_VOTES)
        stop, is_due, gap = self._group.all_reduce(str(step), is_signalled, lambda n: (n > 0, is_due, gap))
        self._step, self._time, self._next_step = step, now, step + gap
        return stop, is_due
