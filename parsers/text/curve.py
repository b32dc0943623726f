"""Places the lines of the training curve on their steps."""

import math

from parsers.events import StepUnit
from parsers.text.axis import Axis, Context
from parsers.text.counters import Reach
from parsers.text.job import Job, is_count, number
from parsers.text.layout import Layout
from parsers.text.lessons import Lessons, Relearned, Source
from parsers.text.shapes import Plan
from parsers.text.sources import Election

# The numbers of unlabelled processes that are taken to print one epoch's loss each, where the log
# does not say how many there are. Any other number of losses in an epoch is a loss for each batch.
_USUAL_CROWDS = (1, 2, 4, 8)
# Bare numbers in front of the losses that rise this often are steps: ranks would have come round again.
_RISES_BY_ONE, _RISES_BY_MORE = 16, 2
# Some line shapes for each rank of the largest job.
_MAX_STEADY = 100_000


class Curve:
    def __init__(self, lessons: Lessons, context: Context, job: Job, election: Election) -> None:
        self._lessons, self._context, self._job, self._election = lessons, context, job, election
        self._axes: dict[int | None, Axis] = {}
        self.attempt = 0
        # The latest step of each rank, and of any.
        self.steps: dict[int | None, float] = {}
        self.step = math.nan
        # A line other than a loss has carried a bare label, so labels are a launcher's.
        self.labels_are_ranks = False
        # The lines that `step_on` may take. Whoever changes the context empties it.
        self.steady: dict[tuple[Layout, tuple[bytes, ...]], tuple[int | None, Axis]] = {}
        self._labels: list[int] = []
        self._totals: object = None
        self._sample_numbers: dict[float, int] = {}
        self._in_epoch: dict[int | None, tuple[float, int]] = {}

    def note_epoch(self, epoch: float, epochs: float | None) -> None:
        if epoch != self._context.epoch:
            self.steady.clear()
        self._context.epoch, self._context.epochs = epoch, epochs or self._context.epochs

    def step_on(self, plan: Plan, line: bytes, time: float) -> tuple[int | None, float] | None:
        """The rank and step of a line that is its rank's last but for a higher count, as most lines are."""
        known = self.steady.get((plan.layout, plan.steady(line)))
        if known is None or not plan.count:
            return None
        rank, axis = known
        count = float(line[plan.count].replace(b",", b""))
        if axis.offset + count > self._job.limit or not is_count(count) or not axis.step_on(count, time):
            return None
        self._election.readings += axis.step != self.step
        self.steps[rank] = self.step = axis.step
        return rank, axis.step

    def advance(self, rank: int | None, plan: Plan, line: bytes, time: float, line_number: int) -> float:
        """The step of the counter in this line."""
        count = float(line[plan.count].replace(b",", b"")) if plan.count else None
        total = float(line[plan.total].replace(b",", b"")) if plan.total else None
        epoch = float(line[plan.epoch].replace(b",", b"")) if plan.epoch else None
        layout = plan.layout
        if count is None:
            assert epoch is not None
            return self.advance_epoch(
                rank, epoch, number(line[plan.epochs]) if plan.epochs else None, line_number
            )
        assert layout.reach is not None
        if plan.epochs:
            self._context.epochs = number(line[plan.epochs])
        if layout.named and layout.named.counts_samples:
            axis = self._axis(rank, layout.reach, layout.bar, "reading")
            position = axis.place(count, total, epoch, time)
            reading = self._sample_numbers.setdefault(position, len(self._sample_numbers) + 1)
            return self._arrive(rank, axis, reading, line_number)
        totals = self._totals
        step = self.advance_count(rank, layout.reach, layout.bar, count, total, epoch, time, line_number)
        if totals != self._totals or len(self.steady) > _MAX_STEADY:
            self.steady.clear()
        elif rank in self._axes and self._axes[rank].step == step:
            self.steady[layout, plan.steady(line)] = rank, self._axes[rank]
        return step

    def advance_count(
        self,
        rank: int | None,
        reach: Reach,
        bar: bool,
        count: float,
        total: float | None,
        epoch: float | None,
        time: float,
        line_number: int,
    ) -> float:
        if not is_count(count) or not is_count(total or 0):
            return math.nan
        axis = self._axes.get(rank) or self._axis(rank, reach, bar, "step")
        step = axis.place(count, total, epoch, time)
        totals = (total, epoch, axis.offset, axis.runs_on)
        if totals != self._totals:
            self._totals = totals
            known_epoch = self._context.epoch if epoch is None else epoch
            whole = axis.job_total(total, known_epoch, self._context.epochs) if total else None
            self._job.count_to(whole, reach >= Reach.STEP and not axis.restarts)
        return self._arrive(rank, axis, step, line_number)

    def advance_epoch(self, rank: int | None, epoch: float, epochs: float | None, line_number: int) -> float:
        """The step of a loss that has only an epoch."""
        source = self._lessons.source
        assert source
        if source in self._lessons.numbered or not is_count(epoch):
            return self.advance_reading(rank, line_number)
        self._check_one_loss_an_epoch(rank, epoch, source)
        axis = self._axis(rank, Reach.EPOCH, False, "epoch")
        self._job.count_to(epochs, False)
        return self._arrive(rank, axis, axis.place(epoch, None, None, math.nan), line_number)

    def advance_reading(self, rank: int | None, line_number: int) -> float:
        """The number of a loss that has no counter."""
        axis = self._axis(rank, Reach.GLOBAL, False, "reading")
        return self._arrive(rank, axis, self.steps.get(rank, 0) + 1, line_number)

    def step_beside(self, rank: int | None, plan: Plan, line: bytes) -> float:
        """The step of a line that is not of the curve: its own where that fits, else the latest."""
        latest = self.steps.get(rank, self.steps.get(0, self.step))
        axis = self._axes.get(rank) or next(iter(self._axes.values()), None)
        if axis is None or axis.restarts:
            return latest
        if self._job.step_unit == "epoch" and plan.epoch:
            own = number(line[plan.epoch])
        elif self._job.step_unit == "step" and plan.count and plan.layout.reach is not Reach.BATCH:
            own = number(line[plan.count])
        else:
            return latest
        if (
            plan.layout.evaluating
            and plan.total
            and self._totals
            and number(line[plan.total]) != self._job.limit
        ):
            return latest
        # Megatron leaves the loss out of its line for as long as steps overflow.
        same_line = plan.total and plan.layout.named and plan.layout.named.name == self._job.format
        reach = math.inf if same_line else 2 * (axis.stride or own)
        near = latest <= own <= min(latest + reach, self._job.limit)
        return own if near and is_count(own) else latest

    def watch_label(self, label: int) -> None:
        """Note the bare number in front of a loss that has no step."""
        labels = self._labels
        if labels and label <= labels[-1]:
            self.labels_are_ranks = True
            return
        labels.append(label)
        spread = len(labels) > _RISES_BY_MORE and labels[-1] - labels[-2] == labels[-2] - labels[-3] > 1
        if spread or len(labels) > _RISES_BY_ONE:
            self._lessons.labels_are_steps, self._lessons.source = True, None
            raise Relearned

    def _axis(self, rank: int | None, reach: Reach, bar: bool, unit: StepUnit) -> Axis:
        if rank not in self._axes:
            self._axes[rank] = Axis(self._context, reach, bar, self.attempt)
            self._job.step_unit = unit
        return self._axes[rank]

    def _arrive(self, rank: int | None, axis: Axis, step: float, line_number: int) -> float:
        if step > self._job.limit or axis.attempt > self.attempt:
            self._job.go_on(line_number, step)
            self.attempt = max(self.attempt, axis.attempt)
        if step != self.step:
            self._election.readings += 1
        self.steps[rank] = self.step = step
        return step

    def _check_one_loss_an_epoch(self, rank: int | None, epoch: float, source: Source) -> None:
        last, losses = self._in_epoch.get(rank, (epoch, 0))
        world = self._job.world_size
        crowds = (1, world) if world else (1,) if source.borrowed else _USUAL_CROWDS
        repeats_were_no_crowd = epoch == last + 1 and losses > 2 and losses not in crowds and not world
        losses = losses + 1 if epoch == last else 1
        self._in_epoch[rank] = epoch, losses
        if losses > max(*crowds, 2) or repeats_were_no_crowd:
            self._lessons.numbered.add(source)
            raise Relearned
