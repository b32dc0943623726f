"""Gives each line its step, on the axis of the rank that printed it."""

import math

from parsers.events import StepUnit
from parsers.text.line.counters import CounterKind
from parsers.text.line.layout import LineLayout
from parsers.text.line.pairs import names_on
from parsers.text.line.plans import LinePlan
from parsers.text.series.axis import Scope, StepAxis
from parsers.text.series.job import JobTracker
from parsers.text.series.rounded import RoundedCounter
from parsers.text.series.rows import RowBuffer
from parsers.text.series.state import MAX_COUNT, RICH_BAR, LogLine, NeedsReparse, ReaderState, is_count

# Where a log gives no world size, this many losses in an epoch are taken as one from each process.
# Any other number is taken as one for each batch.
_USUAL_WORLD_SIZES = (1, 2, 4, 8)
# Bounds `StepTracker.steady`, and leaves room for a few layouts on each rank of a very large job.
_MAX_STEADY = 100_000


class StepTracker:
    """Holds a `StepAxis` for each rank, and starts the job's next attempt when the first of them does."""

    def __init__(self, state: ReaderState, job: JobTracker, rows: RowBuffer) -> None:
        self._state, self._job, self._rows = state, job, rows
        self._axes: dict[int | None, StepAxis] = {}
        self._attempt = 0
        # The latest step of each rank, and of any, and how often that has changed.
        self.by_rank: dict[int | None, float] = {}
        self.step = math.nan
        self.readings = 0
        # The lines that `add_steady` may take. It must be emptied when an epoch or a launch begins.
        self.steady: dict[tuple[LineLayout, object], tuple[int | None, StepAxis]] = {}
        # What the job's total was last worked out from.
        self._total_inputs: object = None
        # The total and the step of the last line that `note_total` took.
        self._agreed: tuple[float | None, float] = (None, math.nan)
        self._lowest_epoch = math.inf
        # Lines that look like an epoch's result also come between the last epoch's batches.
        self._results_within_epoch = False
        self._rounded = RoundedCounter(state.learned)
        self._sample_numbers: dict[float, int] = {}
        self._losses_in_epoch: dict[int | None, tuple[float, int]] = {}

    def note_epoch(self, line: LogLine) -> None:
        """Take the epoch from a line, unless it is a statement's or counts an evaluation's batches."""
        plan, state = line.plan, self._state
        is_statement = plan.statements and not plan.statements.keys() <= {"part", "parts"}
        if plan.epoch and not is_statement and not (plan.layout.evaluating and plan.count):
            if (epoch := line.number(plan.epoch)) != state.epoch:
                self.steady.clear()
                self._lowest_epoch = min(self._lowest_epoch, epoch or 0)
            state.epoch, state.epochs = epoch, line.number(plan.epochs) or state.epochs

    def note_epoch_result(self, line: LogLine) -> None:
        """Take a line with an epoch and no training step. After the last batches, it ends the job."""
        plan, epochs = line.plan, self._job.planned_epochs
        # `Epoch 9/9` opens the tenth epoch where they count from 0.
        if not epochs or line.number(plan.epoch) != epochs or self._lowest_epoch != 1:
            return
        axis = self._axes.get(line.rank) or next(iter(self._axes.values()), None)
        if not axis or not axis.is_in_pass(epochs):
            return
        self._results_within_epoch |= not axis.is_at_end_of_pass
        is_under_way = plan.total and line.count() != line.number(plan.total)
        if not is_under_way and not self._results_within_epoch:
            self._job.note_last_epoch(line.text, self.step, self.readings)

    def note_total(self, line: LogLine) -> None:
        """Take the total from a line without a loss, once its counter has twice agreed with the step."""
        layout = line.plan.layout
        counts_steps = layout.counter_kind in (CounterKind.STEP, CounterKind.GLOBAL) and not line.plan.epoch
        if (
            counts_steps
            and not layout.evaluating
            and self._job.step_unit == "step"
            and line.count() == self.step
        ):
            total = line.number(line.plan.total)
            if total and self._agreed[0] == total and self._agreed[1] != self.step:
                self._job.state_total(total)
            self._agreed = total, self.step

    def add_steady(self, plan: LinePlan, text: bytes) -> LogLine | None:
        """Keep a line that repeats its rank's last with a higher count, as most do. None for any other."""
        if not plan.count or not (known := self.steady.get((plan.layout, plan.steady(text)))):
            return None
        rank, axis = known
        count = float(text[plan.count].replace(b",", b""))
        step, stride = axis.offset + count, count - axis.count
        is_forward = stride > 0.0 and axis.stride and count.is_integer()
        if not is_forward or step > self._job.limit or count >= MAX_COUNT:
            return None
        # The axis's forward move, written out because this runs for nearly every line.
        axis.line = line = LogLine(plan, text, plan.time(text) if plan.time else math.nan, rank)
        axis.step, axis.stride, axis.count = step, stride, count
        self.readings += step != self.step
        self.by_rank[rank] = self.step = step
        self._rows.add_loss_line(line, step)
        return line

    def advance(self, line: LogLine) -> float:
        """The step of the counter in this line."""
        plan, layout, rank = line.plan, line.plan.layout, line.rank
        count, total, epoch = line.count(), line.number(plan.total), line.number(plan.epoch)
        if count is None:
            assert epoch is not None
            return self.advance_epoch(rank, epoch, line.number(plan.epochs))
        assert layout.counter_kind is not None
        if plan.epochs:
            self._state.epochs = line.number(plan.epochs)
        if layout.format and layout.format.counts_samples:
            axis = self._axis(rank, layout.counter_kind, layout.bar, "reading")
            samples = axis.advance(count, total, epoch, line)
            reading = self._sample_numbers.setdefault(samples, len(self._sample_numbers) + 1)
            return self._record_step(rank, axis, reading)
        if layout.counter_multiple != 1:
            count = self._rounded.unround(line, count, self._axes.get(rank))
        total_inputs = self._total_inputs
        step = self.advance_count(line, count, total, layout.counter_kind, layout.bar)
        if total_inputs != self._total_inputs or len(self.steady) > _MAX_STEADY:
            self.steady.clear()
        elif rank in self._axes and self._axes[rank].step == step and layout.counter_multiple == 1:
            self.steady[layout, plan.steady(line.text)] = rank, self._axes[rank]
        return step

    def advance_count(
        self, line: LogLine, count: float, total: float | None, kind: CounterKind, bar: bool
    ) -> float:
        """The step of a count, or NaN for a number that cannot be one."""
        if not is_count(count) or not is_count(total or 0):
            return math.nan
        axis, epoch = self._axis(line.rank, kind, bar, "step"), line.number(line.plan.epoch)
        named = line.plan.layout.format
        if axis.line is None and named and named.epochs_from_zero and RICH_BAR in line.text:
            # The earlier epochs were not drawn.
            axis.offset = min((epoch or 0) * (total or 0), MAX_COUNT)
        step = axis.advance(count, total, epoch, line)
        if (inputs := (total, epoch, axis.offset, axis.scope is Scope.JOB)) != self._total_inputs:
            self._total_inputs = inputs
            counts_steps = kind >= CounterKind.STEP and axis.scope is not Scope.EPOCH
            job_total = axis.job_total(total, epoch) if total else None
            job_total = total if job_total is None and self._job.is_stated_total(total) else job_total
            batches = line.plan.layout.counter_word == "batch" and not line.plan.layout.format
            doubtful = job_total == total and axis.may_count_one_epoch(epoch, batches)
            # The frameworks' steps all run through the whole job.
            whole_job = axis.scope is Scope.JOB or (counts_steps and bool(line.plan.layout.format))
            self._job.set_counter_total(job_total, counts_steps, doubtful, whole_job)
        return self._record_step(line.rank, axis, step)

    def advance_epoch(self, rank: int | None, epoch: float, epochs: float | None) -> float:
        """The step of a loss that has only an epoch."""
        if self._state.learned.loss_key in self._state.learned.numbered or not is_count(epoch):
            return self.advance_reading(rank)
        self._check_one_loss_an_epoch(rank, epoch)
        axis = self._axis(rank, CounterKind.EPOCH, False, "epoch")
        self._job.set_counter_total(epochs, counts_steps=False, doubtful=False, whole_job=True)
        return self._record_step(rank, axis, axis.advance(epoch, None, None, None))

    def leave_out(self, rank: int | None, batches: float) -> None:
        """The counter has counted this many batches that were no steps."""
        if axis := self._axes.get(rank):
            axis.offset -= batches
            axis.count += batches

    def advance_reading(self, rank: int | None) -> float:
        """The number of a loss that has no counter."""
        axis = self._axis(rank, CounterKind.GLOBAL, False, "reading")
        return self._record_step(rank, axis, self.by_rank.get(rank, 0) + 1)

    def nearest(self, line: LogLine) -> float:
        """The step of a line outside the loss series: its own count where that fits, else the latest."""
        plan, layout, job = line.plan, line.plan.layout, self._job
        latest = self.by_rank.get(line.rank, self.by_rank.get(0, self.step))
        axis = self._axes.get(line.rank) or next(iter(self._axes.values()), None)
        counts_steps = job.step_unit == "step" and layout.counter_kind is not CounterKind.BATCH
        own = line.count() if counts_steps else line.number(plan.epoch if job.step_unit == "epoch" else None)
        if own is None or axis is None or axis.scope is Scope.EPOCH:
            return latest
        if layout.evaluating and plan.total and self._total_inputs and line.number(plan.total) != job.limit:
            return latest
        is_near = own <= latest + 2 * (axis.stride or own) or _is_without_its_loss(line, axis.line)
        return own if is_near and latest <= own <= job.limit and is_count(own) else latest

    def _axis(self, rank: int | None, kind: CounterKind, bar: bool, unit: StepUnit) -> StepAxis:
        if rank not in self._axes:
            self._axes[rank] = StepAxis(self._state, kind, bar, self._attempt)
            self._job.step_unit = unit
        return self._axes[rank]

    def _record_step(self, rank: int | None, axis: StepAxis, step: float) -> float:
        if step > self._job.limit or axis.attempt > self._attempt:
            self._job.retract_limit(step)
        if axis.attempt > self._attempt:
            self._attempt = axis.attempt
            self._rows.begin_attempt()
        self.readings += step != self.step
        self.by_rank[rank] = self.step = step
        return step

    def _check_one_loss_an_epoch(self, rank: int | None, epoch: float) -> None:
        """Number the losses instead, if an epoch has more of them than unlabelled processes explain."""
        key, world = self._state.learned.loss_key, self._job.world.size
        assert key
        last, losses = self._losses_in_epoch.get(rank, (epoch, 0))
        expected = (1, world) if world else (1,) if key.borrowed else _USUAL_WORLD_SIZES
        last_had_too_many = epoch == last + 1 and losses > 2 and losses not in expected and not world
        losses = losses + 1 if epoch == last else 1
        self._losses_in_epoch[rank] = epoch, losses
        if losses > max(*expected, 2) or last_had_too_many:
            self._state.learned.numbered.add(key)
            raise NeedsReparse


def _is_without_its_loss(line: LogLine, usual: LogLine | None) -> bool:
    """Whether a line is the usual one less its loss, as programs print it for steps that they skip."""
    layout = line.plan.layout
    if not usual or layout.evaluating or layout.counter_word != usual.plan.layout.counter_word:
        return False
    own, others = (names_on(each.text, each.plan.layout) for each in (line, usual))
    return 2 * len(own & others) >= len(own) > 0
