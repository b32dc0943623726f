"""The training loss: finds the counter for each of its lines, and keeps their readings."""

import math
import re

from parsers.text.line.counters import CounterKind
from parsers.text.line.layout import LineLayout
from parsers.text.line.plans import LinePlan
from parsers.text.series.counter_check import CounterCheck
from parsers.text.series.job import JobTracker
from parsers.text.series.line_kinds import LineKinds
from parsers.text.series.loops import LoopTotals
from parsers.text.series.loss_chooser import TRAINER_BAR, LossChooser
from parsers.text.series.other_metrics import OtherMetrics, other_meanings
from parsers.text.series.records import OpenRecord
from parsers.text.series.rows import Meanings, RowBuffer
from parsers.text.series.state import LogLine, NeedsReparse, ReaderState, RecordState, line_of
from parsers.text.series.steps import StepTracker
from parsers.text.series.trainer_bar import TrainerBar
from parsers.text.series.validation_bar import ValidationBar

# A bare number before each loss is a step if it rises this many times in a row: ranks would have repeated.
_RISES_BY_ONE, _RISES_BY_MORE = 16, 2
# Used on every line, and looking up an enum's member is slow on Python 3.11.
_TRAINING = RecordState.TRAINING
_NO_LETTERS = re.compile(rb"[^A-Za-z]+")


class LossSeries:
    """Steps come from the line, a heading above it, the Trainer's bar or the epoch, if there is one."""

    def __init__(
        self,
        state: ReaderState,
        job: JobTracker,
        record: OpenRecord,
        steps: StepTracker,
        metrics: OtherMetrics,
        rows: RowBuffer,
    ) -> None:
        self._state, self._job, self._record = state, job, record
        self._steps, self._metrics, self._rows = steps, metrics, rows
        self._chooser = LossChooser(state)
        self._check = CounterCheck(state, job)
        self._loops = LoopTotals(state)
        self.bar = TrainerBar(state.learned)
        self.validation = ValidationBar(state.learned)
        self.kinds = LineKinds()
        self.last: LogLine | None = None
        # Layouts that are known to belong to the series and to hold their own counter.
        self.known_layouts: set[LineLayout] = set()
        self._labels: list[int] = []

    def add(self, line: LogLine) -> bool:
        """Keep a line if it belongs to the series. False if it may hold other readings."""
        if self.last and _is_worked_example(line, self.last):
            return True
        uncounted = line.plan.loss and not line.heading and line.plan.layout.counter_kind is None
        if uncounted and self._state.learned.distant_headings:
            line.heading = self._record.distant
        if not (key := self._chooser.key_if_chosen(line, bool(self.bar.last_draw), self._steps.readings)):
            if self._check.active:
                self._check.note_other(line)
            return False
        heading = line.heading if key.borrowed and key.counter != TRAINER_BAR else None
        if self._check.active:
            self._check.note_loss(line, heading, self._record.distant if uncounted else None)
        self._record.distant = None
        plan, layout, state = line.plan, line.plan.layout, self._state
        self._job.note_loss_line(line)
        if layout.bare_label and plan.task and not plan.count and not state.labels_are_ranks:
            self._check_label(int(line.text[plan.task]))
        if key.counter == TRAINER_BAR:
            self.add_held_dict()
            if self.bar.hold(line):
                self.add_held_dict()
        elif key.counter and not key.borrowed:
            if plan.count and not plan.statements and not plan.host and not self._check.active:
                self.known_layouts.add(layout)
            self.add_counted(plan, line.text)
        elif heading:
            meanings = tuple(column.meaning for column in layout.columns)
            self._keep(line, self._step_of_heading(line, heading, meanings))
        elif key.counter and state.epoch is not None:
            self._keep(line, self._steps.advance_epoch(line.rank, state.epoch, state.epochs))
        else:
            if layout.trainer_dict and (total := self.bar.unfinished_total()):
                self._job.set_counter_total(total, counts_steps=False, doubtful=True, whole_job=True)
            self.kinds.note(line)
            self._keep(line, self._steps.advance_reading(line.rank))
        return True

    def add_counted(self, plan: LinePlan, text: bytes) -> None:
        """Keep a line of the series that holds its own counter."""
        record, state = self._record, self._state
        if self.validation.before and self._counts_validation(line_of(plan, text)):
            return
        if line := self._steps.add_steady(plan, text):
            self.last, state.gap, state.interrupted = line, 0, False
            record.state, record.rank = _TRAINING, line.rank
            if plan.eval_loss:
                self._metrics.add_eval_loss(line, plan.eval_loss, self._steps.step)
        else:
            line = line_of(plan, text)
            if total := line.number(plan.total):
                if total in state.learned.side_totals:
                    return
                self._loops.note(total)
            line.rank = self._job.rank_of(plan, text)
            self._steps.note_epoch(line)
            if plan.node:
                self._job.note_loss_line(line)
            self._keep(line, self._steps.advance(line))
        if record.headings:
            record.headings.clear()
            record.row = None

    def add_held_dict(self) -> None:
        """Keep the Trainer's dict that waits for its step, if there is one."""
        if held := self.bar.release():
            line, count, total = held
            self._keep(line, self._steps.advance_count(line, count, total, CounterKind.GLOBAL, bar=True))

    def step_near(self, line: LogLine) -> float:
        """The step of a line outside the series, which may come before the loss of its own step."""
        key, above = self._state.learned.loss_key, line.heading
        borrowed = key.counter if key and key.borrowed else None
        if above and above.plan.layout.counter_word == borrowed and not above.plan.layout.bar:
            meanings = other_meanings(line.plan.layout, RecordState.TRAINING, False)
            self._step_of_heading(line, above, None if line.plan.loss else meanings)
        if line.plan.eval_loss:
            self.add_held_dict()
        return self._steps.nearest(line)

    def _counts_validation(self, line: LogLine) -> bool:
        """True for a draw of the training bar that counts a validation batch. It is kept at the last step."""
        line.rank = self._job.rank_of(line.plan, line.text)
        if (batches := self.validation.batches_before(line)) is None:
            self._keep(line, self._steps.by_rank.get(line.rank, math.nan))
        elif batches:
            self._steps.leave_out(line.rank, batches)
        return batches is None

    def _step_of_heading(self, line: LogLine, heading: LogLine, meanings: Meanings | None) -> float:
        """With `meanings`, later lines of this layout take the reader's shortcut."""
        line.time = heading.time
        if not heading.counted:
            heading.counted = True
            self._steps.advance(heading)
        step = self._steps.by_rank.get(line.rank, math.nan)
        if not math.isnan(step) and line.record is not RecordState.EVALUATION:
            self._record.row = line.rank, step, line.time
            is_plain = not (line.plan.statements or line.plan.eval_loss or line.plan.wrapped_name)
            is_plain &= not (line.plan.loss and self._state.learned.distant_headings)
            if meanings and is_plain and not self._check.active:
                self._record.known_layouts[line.plan.layout] = meanings
        return step

    def _keep(self, line: LogLine, step: float) -> None:
        if math.isnan(step):
            return
        if self.last is None:
            self._job.note_first_loss(line, step)
        self.last = line
        self._state.gap, self._state.interrupted = 0, False
        self._record.state, self._record.rank = _TRAINING, line.rank
        if self._metrics.early:
            self._metrics.add_early(step)
        self._rows.add_loss_line(line, step)
        if line.plan.eval_loss:
            self._metrics.add_eval_loss(line, line.plan.eval_loss, step)

    def _check_label(self, label: int) -> None:
        """Decide whether the bare number in front of a loss without a counter is a rank or a step."""
        labels, learned = self._labels, self._state.learned
        if labels and label <= labels[-1]:
            self._state.labels_are_ranks = True
            return
        labels.append(label)
        spread = len(labels) > _RISES_BY_MORE and labels[-1] - labels[-2] == labels[-2] - labels[-3] > 1
        if spread or len(labels) > _RISES_BY_ONE:
            learned.labels_are_steps, learned.loss_key = True, None
            raise NeedsReparse


def _is_worked_example(line: LogLine, last: LogLine) -> bool:
    """As `Step 1: loss = 500 - 450` in a generated answer: a whole number, on a new line that goes back."""
    if not (line.plan.count and last.plan.count and _has_whole_loss(line)) or _has_whole_loss(last):
        return False
    is_reworded = _NO_LETTERS.sub(b"", line.text) != _NO_LETTERS.sub(b"", last.text)
    return is_reworded and (line.count() or 0) < (last.count() or 0)


def _has_whole_loss(line: LogLine) -> bool:
    return line.plan.loss is not None and line.text[line.plan.place(line.plan.loss.span)].isdigit()
