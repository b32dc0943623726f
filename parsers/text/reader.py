"""One pass over the lines of a text log."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import nan

from parsers.events import Event
from parsers.text.line.alike import whole_line
from parsers.text.line.cells import PlainCells
from parsers.text.line.counters import CounterKind
from parsers.text.line.layout import Dialect
from parsers.text.line.noise import Noise, find_noise
from parsers.text.line.pairs import PlainPairs, ShortLine
from parsers.text.line.patterns import UserPatterns
from parsers.text.line.plans import NOTHING, TO_SHAPE, LinePlan, PlanCache
from parsers.text.line.prose import PARAGRAPH_BYTES
from parsers.text.line.tables import without_grouping
from parsers.text.series.job import JobTracker
from parsers.text.series.loss import LossSeries
from parsers.text.series.nulls import NullLosses
from parsers.text.series.other_metrics import OtherMetrics
from parsers.text.series.records import OpenRecord
from parsers.text.series.rows import RowBuffer
from parsers.text.series.state import LearnedFormat, LogLine, ReaderState, RecordState, line_of
from parsers.text.series.steps import StepTracker

# No stream has so many writers at once, so a line with more prints than this is not a log's.
_MAX_PRINTS = 64
# Bounds the memory that a log of ever new lines can take.
_MAX_KNOWN_LAYOUTS = 20_000
# After this many new lines of noise, the rest of the chunk is searched for noise at once.
_MUCH_NOISE = 32
# Looking up an enum's member is slow on Python 3.11.
_BATCH = CounterKind.BATCH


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
        # For the rows under the latest header: what takes their plain metrics out, and the plans of the rest.
        self._cells: PlainCells | None = None
        self._short_rows = self._plans
        self._metrics = OtherMetrics(self.rows)
        self._loss = LossSeries(state, self._job, self._record, self._steps, self._metrics, self.rows)

    def read(self, lines: list[bytes], numbers: Sequence[int], last: bool) -> list[Event]:
        state, record, loss = self._state, self._record, self._loss
        state.line_numbers = numbers or state.line_numbers[-1:]
        if len(loss.known_layouts) + len(record.known_layouts) > _MAX_KNOWN_LAYOUTS:
            loss.known_layouts.clear()
            record.known_layouts.clear()
        shapes = b"\n".join(lines).translate(TO_SHAPE).split(b"\n")
        noise, new_noise = Noise(set(), set()), 0
        patterns, known_layouts, after_noise = self._patterns, loss.known_layouts, -1
        for index, text in enumerate(lines):
            state.index = index
            if not text or (patterns and self._read_match(patterns, text, shapes[index])):
                continue
            if self._wrapped_name:
                self._read_after_name(text)
                continue
            if not (plan := self._plans.by_shape.get(shape := shapes[index])):
                if not record.state and (
                    shape in noise.sure or (shape in noise.unless_rows and not self._plans.may_be_row(shape))
                ):
                    plan = NOTHING
                else:
                    plan, text = self._plan_of_new_shape(text, shape)
                    # The start of a longer line usually settles it, which is quicker.
                    new_noise += plan is NOTHING and len(shape) <= PARAGRAPH_BYTES
                    if new_noise == _MUCH_NOISE:
                        new_noise += 1
                        noise = find_noise(self._plans.unknown(shapes[index:]))
            # Most lines take a shortcut: noise, and those like an earlier one of the loss or its record.
            if plan.layout in known_layouts:
                loss.add_counted(plan, text)
            elif plan is NOTHING:
                if index == after_noise:
                    # The line before has ended whatever a line can end.
                    state.gap += 1
                else:
                    self._read_line(plan, text)
                after_noise = index + 1
            elif (
                (row := record.row)
                and (meanings := record.known_layouts.get(plan.layout))
                and (not plan.has_rank or self._job.rank_of(plan, text) == row[0])
            ):
                self.rows.add(plan, text, meanings, row)
            elif plan.grouped_under:
                plain = without_grouping(text, plan.grouped_under)
                self._read_line(self._plan(plain), plain)
            elif plan.split:
                self._read_prints(plan, text)
            elif not (plan.layout.only_counts and self._is_amid_draws(plan, lines, shapes, index)):
                self._read_line(plan, text)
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
        self._read_prints(self._plan(text), text)

    def _plan(self, text: bytes) -> LinePlan:
        return self._plans.plan(text, text.translate(TO_SHAPE), in_record=bool(self._record.state))

    def _plan_of_new_shape(self, text: bytes, shape: bytes) -> tuple[LinePlan, bytes]:
        """The plan and the text that it is for, which may be the line without what changes every time."""
        pairs, known = self._pairs, self._loss.known_layouts
        if alike := self._plans.made_alike(text, shape):
            its_shape = alike.translate(TO_SHAPE)
            if (plan := self._plans.by_shape.get(its_shape)) and not plan.statements:
                return plan, alike
            # A statement may be shown to the user, as it was printed.
            if not self._plan(alike).statements:
                text, shape = alike, its_shape
        # Until the loss and its counter are settled, any number may be one of them.
        if pairs.are_worth_taking and known and (taken := self._without_plain_metrics(text)):
            plan, short = taken
            if self._keeps_plain_metrics(plan, short) and pairs.reads_the_same(short, plan.layout):
                self.rows.note_taken_out(short.metrics)
                return taken
        plan = self._plans.plan(text, shape, bool(self._record.state))
        if plan.layout.columns and plan.layout not in known:
            pairs.note(plan.layout)
        return plan, text

    def _without_plain_metrics(self, text: bytes) -> tuple[LinePlan, ShortLine] | None:
        if (dialect := self._plans.dialect).header:
            if not (self._cells and self._cells.header is dialect.header):
                self._cells = PlainCells(dialect.header, self._pairs)
                self._short_rows = self._plans_for(replace(dialect, header=self._cells.short_header))
            if row := self._cells.take_out(text):
                return self._short_rows.plan(row, row.translate(TO_SHAPE), in_record=True), row
        short = self._pairs.take_out(text)
        return (self._plan(short), short) if short else None

    def _keeps_plain_metrics(self, plan: LinePlan, text: bytes) -> bool:
        """Whether all of a line's plain metrics are kept at one step, whatever their names are."""
        if plan.loss:
            return plan.count is not None
        key = self._state.learned.loss_key
        if b"null" in text or not key or not key.name:
            return plan.layout in self._loss.known_layouts
        return plan.count is not None or self._record.state is RecordState.TRAINING

    def _is_amid_draws(self, plan: LinePlan, lines: list[bytes], shapes: list[bytes], index: int) -> bool:
        """Of a bar that only counts, a draw between two others adds nothing to them."""
        if self._patterns or not 0 < index < len(lines) - 1:
            return False
        if not shapes[index - 1] == shapes[index] == shapes[index + 1]:
            return False
        return len(set(map(plan.steady, lines[index - 1 : index + 2]))) == 1

    def _read_match(self, patterns: UserPatterns, text: bytes, shape: bytes) -> bool:
        """Read a line that one of the user's patterns matches. False if none does."""
        if not (groups := patterns.match(text)):
            return False
        plan = self._plans.plan_of_match(text, shape, groups)
        if not patterns.give_loss:
            self._read_prints(self._plan(text), text)
        if plan.layout.columns:
            self._state.index = int(self._state.index) + 1 - 1 / _MAX_PRINTS
            self._read_line(plan, text)
        return True

    def _read_prints(self, plan: LinePlan, text: bytes) -> None:
        """Read a line that may hold the prints of several processes, each as a line of its own."""
        for _ in range(_MAX_PRINTS - 1):
            if not plan.split:
                self._read_line(plan, text)
                return
            prefix_end, second = plan.split
            first, text = text[:second], text[:prefix_end] + text[second:]
            self._read_line(self._plan(first), first)
            plan = self._plan(text)
            self._state.index += 1 / _MAX_PRINTS

    def _read_line(self, plan: LinePlan, text: bytes) -> None:
        if text.endswith((b"}", b"},")) and b"null" in text:
            null_line, last = LogLine(plan, text, nan), self._loss.last
            if last and (whole := whole_line(last.text)) is not last.text:
                last = LogLine(self._plan(whole), whole, nan)
            if with_nan := self._nulls.with_nan(null_line, last, self._steps.readings):
                plan, text = self._plan(with_nan), with_nan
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
        line = line_of(plan, text, self._job.rank_of(plan, text))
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
