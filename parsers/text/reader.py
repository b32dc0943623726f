"""One pass over the lines of a text log."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import nan

from parsers.events import Event
from parsers.lines.prefixes import Span
from parsers.text.line.counters import CounterKind
from parsers.text.line.layout import Dialect
from parsers.text.line.pairs import PlainPairs, ShortLine
from parsers.text.line.patterns import UserPatterns
from parsers.text.line.plans import NOTHING, TO_SHAPE, LinePlan, PlanCache
from parsers.text.line.tables import without_grouping
from parsers.text.series.job import JobTracker
from parsers.text.series.loss import LossSeries
from parsers.text.series.nulls import NullLosses
from parsers.text.series.other_metrics import OtherMetrics
from parsers.text.series.records import OpenRecord
from parsers.text.series.rows import RowBuffer
from parsers.text.series.state import LearnedFormat, LineRun, LogLine, ReaderState, RecordState
from parsers.text.series.steps import StepTracker

# No stream has so many writers at once, so a line with more prints than this is not a log's.
_MAX_PRINTS = 64
# Bounds the memory that a log of ever new lines can take.
_MAX_KNOWN_LAYOUTS = 20_000
# Looking up an enum's member is slow on Python 3.11.
_BATCH, _CLOSED = CounterKind.BATCH, RecordState.CLOSED


class LineReader:
    """Passes each line through these stages, in order. Each keeps its own state; none calls the reader.

    1. `PlanCache`: where the line's parts lie. Its state is the table header in force.
    2. `JobTracker`: the world size, the total, the ending, and the line's rank.
    3. `OpenRecord`: whether the line continues a record of several lines. Its state is a `RecordState`.
    4. `LossSeries`: takes the line if it holds the training loss, and has `StepTracker` give it a step.
    5. `OtherMetrics`: takes any other line, at the nearest step.

    The last two write to `RowBuffer`. A stage raises `NeedsReparse` if a line changes what earlier ones mean.
    """

    def __init__(
        self,
        dialect: Dialect,
        learned: LearnedFormat,
        patterns: UserPatterns | None,
        format_name: str,
        plans_for: Callable[[Dialect], PlanCache],
    ) -> None:
        self._patterns = patterns
        self._plans_for = plans_for
        self._plans = plans_for(
            replace(dialect, labels_are_steps=learned.labels_are_steps, counter=learned.counter)
        )
        self._state = state = ReaderState(learned, loss_from_patterns=bool(patterns and patterns.give_loss))
        self._job = JobTracker(state, format_name)
        self._record = OpenRecord()
        self._wrapped_name = b""
        self._nulls = NullLosses()
        self.rows = RowBuffer(state)
        self._steps = StepTracker(state, self._job, self.rows)
        self._pairs = PlainPairs(self._plans.dialect, self.rows.has_room_for)
        self._metrics = OtherMetrics(self.rows)
        self._loss = LossSeries(state, self._job, self._record, self._steps, self._metrics, self.rows)

    def read(self, lines: list[bytes], numbers: Sequence[int], last: bool) -> list[Event]:
        state, record, loss = self._state, self._record, self._loss
        state.line_numbers = numbers or state.line_numbers[-1:]
        shapes = b"\n".join(lines).translate(TO_SHAPE).split(b"\n")
        # Nearly all lines are like an earlier line of the loss. Those are collected, and handed on together.
        plans: list[LinePlan] = []
        texts: list[bytes] = []
        after_noise = -1
        for index, text in enumerate(lines):
            groups = self._patterns.match(text) if self._patterns and text else ()
            plan = None
            if text and not groups and not self._wrapped_name:
                if not (plan := self._plans.by_shape.get(shapes[index])):
                    plan, text = self._plan_of_new_shape(text, shapes[index], index, bool(plans))
                if plan.layout in loss.known_layouts:
                    plans.append(plan)
                    texts.append(text)
                    continue
                if plan is NOTHING and index == after_noise:
                    # The line before has ended whatever a line can end.
                    state.gap, after_noise = state.gap + 1, index + 1
                    continue
            if plans:
                loss.add_run(LineRun(index - len(plans), plans, texts))
                plans, texts = [], []
            state.index = index
            if plan is None:
                if groups:
                    self._read_match(groups, text, shapes[index])
                elif text:
                    self._read_after_name(text)
            elif (
                (row := record.row)
                and (meanings := record.known_layouts.get(plan.layout))
                and (not plan.has_rank or self._job.rank_of(plan, text) == row[0])
            ):
                self.rows.add(plan, text, meanings, row)
            elif plan.grouped_under:
                plain = without_grouping(text, plan.grouped_under)
                self._read_line(self._plan(plain, plain.translate(TO_SHAPE)), plain)
            elif plan.split:
                self._read_prints(plan, text)
            elif not (plan.layout.only_counts and self._is_amid_draws(plan, lines, shapes, index)):
                self._read_line(plan, text)
                after_noise = index + 1 if plan is NOTHING else -1
        loss.add_run(LineRun(len(lines) - len(plans), plans, texts))
        if last:
            state.index = len(state.line_numbers) - 1 / _MAX_PRINTS
            loss.add_held_dict()
        return self.rows.flush() + self._job.flush(self._steps.readings, self.rows.in_percent)

    @property
    def notice(self) -> str | None:
        return self._loss.kinds.notice

    def _read_after_name(self, text: bytes) -> None:
        """Read a line that may open with the value of the name that ended the line before."""
        name, self._wrapped_name, body = self._wrapped_name, b"", text.lstrip()
        if body != text:
            text = text[: -len(body)] + name + b" " + body
        self._read_prints(self._plan(text, text.translate(TO_SHAPE)), text)

    def _plan(self, text: bytes, shape: bytes, after_loss: bool = False) -> LinePlan:
        """`after_loss` is True after a line of the loss that has not been handed on yet."""
        return self._plans.plan(text, shape, after_loss or self._record.state is not _CLOSED)

    def _plan_of_new_shape(
        self, text: bytes, shape: bytes, index: int, after_loss: bool
    ) -> tuple[LinePlan, bytes]:
        """The plan and the text that it is for, which may be the line without its plain metrics."""
        pairs, known = self._pairs, self._loss.known_layouts
        if len(known) + len(self._record.known_layouts) > _MAX_KNOWN_LAYOUTS:
            known.clear()
            self._record.known_layouts.clear()
        # Until the loss and its counter are settled, any number may be one of them.
        if pairs.are_worth_taking and known and (short := pairs.take_out(text)):
            shape_left = short.translate(TO_SHAPE)
            plan = self._plans.by_shape.get(shape_left) or self._plan(short, shape_left, after_loss)
            if self._keeps_plain_metrics(plan, short, after_loss) and pairs.reads_the_same(
                short, plan.layout
            ):
                self.rows.note_taken_out(index, short.metrics)
                return plan, short
        plan = self._plan(text, shape, after_loss)
        if plan.layout.columns:
            pairs.note(plan.layout)
        return plan, text

    def _keeps_plain_metrics(self, plan: LinePlan, text: bytes, after_loss: bool) -> bool:
        """Whether all of a line's plain metrics are kept at one step, whatever their names are."""
        if plan.loss:
            return plan.count is not None
        key = self._state.learned.loss_key
        if b"null" in text or not key or not key.name:
            return plan.layout in self._loss.known_layouts
        return plan.count is not None or after_loss or self._record.state is RecordState.TRAINING

    def _is_amid_draws(self, plan: LinePlan, lines: list[bytes], shapes: list[bytes], index: int) -> bool:
        """Of a bar that only counts, a draw between two others adds nothing to them."""
        if self._patterns or not 0 < index < len(lines) - 1:
            return False
        if not shapes[index - 1] == shapes[index] == shapes[index + 1]:
            return False
        return len(set(map(plan.steady, lines[index - 1 : index + 2]))) == 1

    def _read_match(self, groups: tuple[tuple[str, Span], ...], text: bytes, shape: bytes) -> None:
        """Read a line that one of the user's patterns matches."""
        plan = self._plans.plan_of_match(text, shape, groups)
        if not self._state.loss_from_patterns:
            self._read_prints(self._plan(text, shape), text)
        if plan.layout.columns:
            self._state.index = int(self._state.index) + 1 - 1 / _MAX_PRINTS
            self._read_line(plan, text)

    def _read_prints(self, plan: LinePlan, text: bytes) -> None:
        """Read a line that may hold the prints of several processes, each as a line of its own."""
        for _ in range(_MAX_PRINTS - 1):
            if not plan.split:
                self._read_line(plan, text)
                return
            prefix_end, second = plan.split
            first, text = text[:second], text[:prefix_end] + text[second:]
            self._read_line(self._plan(first, first.translate(TO_SHAPE)), first)
            plan = self._plan(text, text.translate(TO_SHAPE))
            self._state.index += 1 / _MAX_PRINTS

    def _read_line(self, plan: LinePlan, text: bytes) -> None:
        if text.endswith((b"}", b"},")) and b"null" in text:
            null_line, last = LogLine(plan, text, nan), self._loss.last
            if last and isinstance(last.text, ShortLine):
                whole = last.text.whole
                last = LogLine(self._plan(whole, whole.translate(TO_SHAPE)), whole, nan)
            if with_nan := self._nulls.with_nan(null_line, last, self._steps.readings):
                plan, text = self._plan(with_nan, with_nan.translate(TO_SHAPE)), with_nan
        layout, self._record.row = plan.layout, None
        if layout.blank:
            self._loss.bar.clear()
            return
        if layout.header:
            self._plans = self._plans_for(replace(self._plans.dialect, header=layout.header))
        self.rows.damaged += layout.damaged
        self._state.labels_are_ranks |= layout.bare_label and not layout.columns
        if plan.statements:
            self._steps.steady.clear()
            self._job.note_statements(plan, text, self._steps.step, self._steps.readings)
        if not (continues := self._record.continued_by(layout)):
            self._state.gap += not layout.columns and not layout.bar
            self._metrics.drop_early_record()
        self._state.interrupted |= not plan.loss
        if plan.wrapped_name and self._record.state:
            self._wrapped_name = text[plan.wrapped_name]
        if not layout.columns and layout.counter_kind is None:
            return
        line = LogLine(plan, text, plan.time(text) if plan.time else nan, self._job.rank_of(plan, text))
        if continues:
            self._record.join(line)
        elif layout.counter_kind is not None:
            self._steps.note_epoch(line)
            if plan.epoch and (layout.evaluating or not plan.count):
                self._steps.note_epoch_result(line)
            if layout.evaluating and layout.bar:
                self._loss.validation.draw(line, self._loss.last)
            if self._record.begin(line) and layout.untitled_bar and plan.total:
                self._loss.bar.draw(line)
                self._loss.add_held_dict()
        if layout.columns and not self._loss.add(line):
            self._metrics.add(line, self._loss.step_near(line))
        if plan.total and not plan.loss and layout.counter_kind is not _BATCH:
            self._steps.note_total(line)
