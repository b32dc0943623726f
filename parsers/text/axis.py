"""Turns the counter that one rank prints into a rising step, through epochs, repeats and resumes."""

import math
from dataclasses import dataclass

from parsers.text.counters import Reach

# Processes that share a stream print the same step within this time; a later repeat is another pass.
_SAME_STEP_S = 30
# How many readings one such process is taken to lag behind another before any repeat has shown them.
_LAG_READINGS = 2
# More lines than this between two readings are a new launch's start-up.
_START_UP_LINES = 30


@dataclass
class Context:
    """What the lines between the readings have said."""

    # Counts of the lines that told of a resume, and of any start-up.
    resumes: int = 0
    launches: int = 0
    # The latest epoch, and the number of epochs, on any line.
    epoch: float | None = None
    epochs: float | None = None
    # Lines since the last reading of any rank.
    gap: int = 0


class Axis:
    """The steps of one rank."""

    def __init__(self, context: Context, reach: Reach, bar: bool, attempt: int) -> None:
        self._context, self._reach, self._bar = context, reach, bar
        self.attempt = attempt
        self.step = math.nan
        self.offset = 0.0
        self.stride = 0.0
        # The counter was seen to restart with an epoch, or to run on through one.
        self.restarts = False
        self.runs_on = reach in (Reach.GLOBAL, Reach.EPOCH)
        self.first_epoch: float | None = None
        self._count = self._first = self._first_of_pass = -math.inf
        self._total: float | None = None
        self._epoch: float | None = None
        self._offsets: dict[float | None, float] = {}
        self._time = math.nan
        self._resumes, self._launches = context.resumes, context.launches
        # Several processes print under this rank's label.
        self._crowded = False

    def place(self, count: float, total: float | None, own_epoch: float | None, time: float) -> float:
        """The step of a reading. `attempt` rises where the reading opens a new attempt."""
        context = self._context
        epoch = context.epoch if own_epoch is None else own_epoch
        if (
            count > self._count
            and epoch == self._epoch
            and context.launches == self._launches
            and self.stride
        ):
            self.stride = count - self._count
        else:
            earlier = self._turn(count, epoch, own_epoch is not None, time)
            if earlier is not None:
                return earlier
            self._resumes, self._launches = context.resumes, context.launches
            self._epoch = epoch
            self._offsets[epoch] = self.offset
        self._count, self._total, self._time = count, total, time
        self.step = step = self.offset + count
        return step

    def step_on(self, count: float, time: float) -> bool:
        """Advance within an epoch. False, with nothing changed, if the count needs `place`."""
        if count <= self._count or not self.stride:
            return False
        self.stride, self._count, self._time = count - self._count, count, time
        self.step = self.offset + count
        return True

    def _turn(self, count: float, epoch: float | None, own: bool, time: float) -> float | None:
        """Handle all but a plain advance. Gives the step of a reading that repeats an earlier one."""
        if self._count == -math.inf:
            self._first = self._first_of_pass = count
            self.first_epoch = epoch
            return None
        resumed = self._context.resumes != self._resumes
        launched = self._context.launches != self._launches or self._context.gap > _START_UP_LINES
        next_epoch = epoch is not None and (self._epoch is None or epoch > self._epoch)
        if count > self._count and not (own and self.restarts and epoch != self._epoch):
            if next_epoch and self._epoch is not None and not self.restarts:
                self.runs_on |= own or self._reach is Reach.STEP
            self.stride = count - self._count
            self.attempt += resumed
            return None
        if count == self._count and not resumed and self._repeats(count, next_epoch, own, time):
            self._crowded |= not self._bar
            if self._bar and count == 0:
                # Lightning resets its bar before it gives it the next epoch's title.
                self._epoch, self._offsets[epoch] = epoch, self.offset
            return self.step
        if next_epoch and not self.runs_on and (own or self.restarts or not resumed):
            self.attempt += resumed
            self._begin_pass(count)
            return None
        return self._go_back(count, epoch if own else self._epoch, resumed, launched)

    def _repeats(self, count: float, next_epoch: bool, own: bool, time: float) -> bool:
        # An epoch's heading may be printed before its predecessor's last line is drawn again.
        at_the_end = count > self._first_of_pass and not (own and next_epoch)
        if self.runs_on or at_the_end or (self._bar and count == 0):
            return True
        much_later = self._reach is Reach.BATCH and not self._bar and time - self._time > _SAME_STEP_S
        return not next_epoch and not much_later

    def _go_back(self, count: float, epoch: float | None, resumed: bool, launched: bool) -> float | None:
        offset = self._offsets.get(epoch, self.offset)
        behind = self.step - (offset + count)
        from_the_top = count <= max(self._first, 1) + self.stride * self.restarts and (
            epoch is None or epoch == self._epoch or self.first_epoch is None or epoch <= self.first_epoch
        )
        by_epoch = not self.runs_on and (self.restarts or self._reach is Reach.BATCH)
        if not launched and not self._bar:
            lagging = 0 <= behind <= _LAG_READINGS * self.stride and not (from_the_top and by_epoch)
            if lagging or (self._crowded and not (from_the_top and by_epoch and behind > 4 * self.stride)):
                self._crowded = True
                return offset + count
        if by_epoch and from_the_top and not resumed:
            self._begin_pass(count)
            if epoch != self._epoch:
                self._offsets.clear()
        else:
            self.attempt += 1
            self.offset, self._first_of_pass = offset, count
        return None

    def _begin_pass(self, count: float) -> None:
        self.restarts = True
        self.offset += max(self._count, self._total or 0)
        # A bar's 0 is the state after the last batch, but a printed 0 is a batch of its own.
        if self.offset + count <= self.step and not self._bar:
            self.offset = self.step + 1 - count
        self._first_of_pass = count
        self._first = min(self._first, count)

    def job_total(self, total: float, epoch: float | None, epochs: float | None) -> float | None:
        """The job's number of steps, given the total beside the counter; None where that leaves it open."""
        if self.runs_on or (epoch is None and not self.restarts):
            return total
        if self._reach is Reach.STEP and not self.restarts:
            return total if epochs in (None, 1) else None
        # `Epoch 0/9` means nine epochs to some programs and ten to others.
        if epoch is not None and epochs and self.first_epoch == 1 and epoch <= epochs:
            return self.offset + (epochs - epoch + 1) * total
        return None
