"""Turns the counter that one rank prints into a rising step, through epochs, repeats and resumes."""

import math
from enum import Enum, auto

from parsers.text.line.alike import whole_line
from parsers.text.line.counters import CounterKind
from parsers.text.series.state import LogLine, NeedsReparse, ReaderState

# Processes that share a stream print the same step within this time; a later repeat is another pass.
_SAME_STEP_S = 30
# How many readings one such process is taken to lag behind another before any repeat has shown them.
_LAG_READINGS = 2
# More lines than this between two readings are a new launch's start-up.
_START_UP_LINES = 30
# Python writes to a file or a pipe in blocks of 8 kB. Lines of the loss fill at least this much of one.
_MIN_BLOCK_BYTES = 4096
# The clocks of a job's hosts agree better than this.
_CLOCK_SKEW_S = 2


class Scope(Enum):
    """What a counter runs through. It leaves UNKNOWN once, at the first end of an epoch that shows which."""

    UNKNOWN = auto()
    EPOCH = auto()  # The counter has restarted.
    JOB = auto()  # It ran on into the next epoch, or its name says that it will.


class StepAxis:
    """The steps of one rank: `step` is `offset` plus the printed count.

    Its state is a `Scope`, and each count makes one of these moves:

    - forward: a higher count. Into a new epoch, this turns UNKNOWN into JOB;
    - repeat: an earlier step again, from a bar's redraw or another process with the same label;
    - new pass: the counter restarts, `offset` grows by the last pass's length, and UNKNOWN becomes EPOCH;
    - new attempt: the counter goes back, or a line told of a resume, and `attempt` rises.
    """

    def __init__(self, state: ReaderState, kind: CounterKind, bar: bool, attempt: int) -> None:
        self._state, self._kind, self._bar = state, kind, bar
        self.scope = Scope.JOB if kind in (CounterKind.GLOBAL, CounterKind.EPOCH) else Scope.UNKNOWN
        self.attempt, self.step, self.offset, self.stride = attempt, math.nan, 0.0, 0.0
        # The last reading, and the reader's counts at that time.
        self.count = -math.inf
        self.line: LogLine | None = None
        # The first loss and its line; and whether lines stood before it, as they then would at a restart.
        self._first_loss, self._began_at = math.nan, 0
        self._prints_at_start = state.interrupted
        self._total: float | None = None
        self._epoch: float | None = None
        self._resumes, self._launches = state.resumes, state.launches
        # The lowest count that began a pass, the one that began this pass, and each epoch's offset.
        self._first = self._first_of_pass = -math.inf
        self._first_epoch: float | None = None
        self._offsets: dict[float | None, float] = {}
        # Several processes print under this rank's label.
        self._shared = self._in_blocks = False

    def advance(
        self, count: float, total: float | None, own_epoch: float | None, line: LogLine | None
    ) -> float:
        """The step of a reading. `own_epoch` is the one on its line."""
        epoch = self._state.epoch if own_epoch is None else own_epoch
        if self.count == -math.inf:
            self._first, self._first_of_pass, self._first_epoch = count, count, epoch
            self._first_loss, self._began_at = line.loss() if line else math.nan, self._state.line_number
        elif (repeated := self._move(count, epoch, own_epoch is not None, line)) is not None:
            return repeated
        self._resumes, self._launches = self._state.resumes, self._state.launches
        self.count, self._total, self._epoch, self.line = count, total, epoch, line
        self._offsets[epoch], self.step = self.offset, self.offset + count
        return self.step

    def job_total(self, total: float, own_epoch: float | None) -> float | None:
        """The job's number of steps, given the total beside the counter; None where that leaves it open."""
        epoch, epochs = self._state.epoch if own_epoch is None else own_epoch, self._state.epochs
        if self.scope is Scope.JOB or (self.scope is Scope.UNKNOWN and epoch is None):
            return total
        if self.scope is Scope.UNKNOWN and self._kind is CounterKind.STEP:
            return total if epochs in (None, 1) else None
        # `Epoch 0/9` means nine epochs to some programs and ten to others.
        if epoch is not None and epochs and self._first_epoch == 1 and epoch <= epochs:
            return self.offset + (epochs - epoch + 1) * total
        return None

    def is_in_pass(self, number: float) -> bool:
        """Whether the counter has run through its total one time fewer than this, and begun again."""
        return self.scope is Scope.EPOCH and self.offset == (number - 1) * (self._total or math.nan)

    @property
    def is_at_end_of_pass(self) -> bool:
        """No further count of this pass will be logged."""
        return self.count + max(self.stride, 1) > (self._total or math.inf)

    def may_count_one_epoch(self, own_epoch: float | None, batches: bool) -> bool:
        """Whether the total beside the counter may be only an epoch's. `batches` is what its name says."""
        if self.scope is not Scope.UNKNOWN or self._state.epochs == 1:
            return False
        return own_epoch is not None or self._state.epoch is not None or batches

    def _move(self, count: float, epoch: float | None, own: bool, line: LogLine | None) -> float | None:
        """Make the move that a count calls for. Only a repeat returns a step."""
        resumed = self._state.resumes != self._resumes
        next_epoch = epoch is not None and (self._epoch is None or epoch > self._epoch)
        if count > self.count and not (own and self.scope is Scope.EPOCH and epoch != self._epoch):
            crossed_epoch = next_epoch and self._epoch is not None and self.scope is Scope.UNKNOWN
            if crossed_epoch and (own or self._kind is CounterKind.STEP):
                self.scope = Scope.JOB
            self.stride = count - self.count
        elif count == self.count and not resumed and self._repeats(count, next_epoch, own, line):
            self._shared |= not self._bar
            if self._bar and count == 0:
                # Lightning resets its bar before it gives it the next epoch's title.
                self._epoch, self._offsets[epoch] = epoch, self.offset
            return self.step
        elif next_epoch and self.scope is not Scope.JOB and (own or self.scope is Scope.EPOCH or not resumed):
            self._begin_pass(count)
        else:
            return self._go_back(count, epoch if own else self._epoch, resumed, line)
        self.attempt += resumed
        return None

    def _repeats(self, count: float, next_epoch: bool, own: bool, line: LogLine | None) -> bool:
        # An epoch's heading may be printed before its predecessor's last line is drawn again.
        at_the_end = count > self._first_of_pass and not (own and next_epoch)
        if self.scope is Scope.JOB or at_the_end or (self._bar and count == 0):
            return True
        much_later = (
            self._kind is CounterKind.BATCH and not self._bar and self._seconds_to(line) > _SAME_STEP_S
        )
        return not next_epoch and not much_later

    def _seconds_to(self, line: LogLine | None) -> float:
        return line.time - self.line.time if line and self.line else math.nan

    def _go_back(
        self, count: float, epoch: float | None, resumed: bool, line: LogLine | None
    ) -> float | None:
        """A lower count is a lagging process's repeat, a new pass without a new epoch, or a new attempt."""
        offset = self._offsets.get(epoch, self.offset)
        behind = self.step - (offset + count)
        no_later = epoch is None or self._first_epoch is None or epoch <= self._first_epoch
        may_restart = self._kind is CounterKind.BATCH or (line is not None and self._loss_carries_on(line))
        starts_over = (
            (self.scope is Scope.EPOCH or (self.scope is Scope.UNKNOWN and may_restart))
            and count <= max(self._first, 1) + self.stride * (self.scope is Scope.EPOCH)
            and (no_later or epoch == self._epoch)
        )
        if line and not self._bar and self._is_buffered_block(count, line, starts_over):
            self._shared = self._in_blocks = True
            self._resumes, self._launches = self._state.resumes, self._state.launches
            return offset + count
        launched = self._state.launches != self._launches or self._state.gap > _START_UP_LINES
        if not launched and not self._bar:
            lagging = 0 <= behind <= _LAG_READINGS * self.stride and not starts_over
            if lagging or (self._shared and not (starts_over and behind > 4 * self.stride)):
                self._shared = True
                return offset + count
        if starts_over and not resumed:
            self._begin_pass(count)
            if epoch != self._epoch:
                self._offsets.clear()
        else:
            self.attempt += 1
            self.offset, self._first_of_pass = offset, count
        return None

    def _loss_carries_on(self, line: LogLine) -> bool:
        """In a new epoch the loss stays where it was. In a new start it returns to its first value."""
        if not self.line or self._first > max(self.stride, 1) or self._state.launches != self._launches:
            return False
        loss = line.loss()
        return 2 * abs(loss - self.line.loss()) < abs(loss - self._first_loss)

    def _is_buffered_block(self, count: float, line: LogLine, starts_over: bool) -> bool:
        """Whether a lower count comes from another process, which shares the file and flushes in blocks."""
        state, seconds = self._state, self._seconds_to(line)
        if starts_over and not line.plan.epoch:
            return False
        if seconds < -_CLOCK_SKEW_S or state.line_number <= state.learned.blocks_until:
            return True
        is_printed = not line.plan.layout.table and not line.text.endswith(b"}")
        if state.interrupted or seconds > _SAME_STEP_S or not is_printed or state.resumes != self._resumes:
            return False
        if (
            self._in_blocks
            or (state.line_number - self._began_at) * len(whole_line(line.text)) < _MIN_BLOCK_BYTES
        ):
            return self._in_blocks
        if self._prints_at_start and self.attempt and not state.learned.blocks_until:
            # What looked like restarts were the other processes' first blocks.
            state.learned.blocks_until = state.line_number
            raise NeedsReparse
        return self._prints_at_start or (count == self._first and line.rank is None)

    def _begin_pass(self, count: float) -> None:
        self.scope = Scope.EPOCH
        self.offset += max(self.count, self._total or 0)
        # A bar's 0 is the state after the last batch, but a printed 0 is a batch of its own.
        if self.offset + count <= self.step and not self._bar:
            self.offset = self.step + 1 - count
        self._first, self._first_of_pass = min(self._first, count), count
