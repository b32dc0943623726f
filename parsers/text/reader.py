"""One pass over a text log: sends each line to the curve, to the readings beside it, or to the facts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from parsers.events import Damaged, Event, Resumed
from parsers.formats import GENERAL
from parsers.patterns import Patterns
from parsers.text.axis import Context
from parsers.text.beside import Beside, Meanings, meanings_beside
from parsers.text.counters import Reach
from parsers.text.curve import Curve
from parsers.text.job import Job, number
from parsers.text.layout import Dialect, Layout
from parsers.text.lessons import Lessons, Source
from parsers.text.records import Heading, Records
from parsers.text.rows import Rows
from parsers.text.shapes import TO_SHAPE, Plan, Shapes
from parsers.text.sources import TRAINER_BAR, Election, Surroundings
from parsers.text.tables import Header
from parsers.text.trainer_bar import TrainerBar

# No stream is shared by so many writers at once; a line with more seams is not a log's.
_MAX_SEAMS = 64
# These bound the memory that a log of ever new lines can take.
_MAX_TABLES, _MAX_KNOWN_LAYOUTS = 16, 20_000


class Reader:
    """Raises Relearned where a line changes what earlier ones mean.

    A line's `index` is its place in the chunk, with a fraction for the later prints of a shared line.
    """

    def __init__(
        self, dialect: Dialect, lessons: Lessons, patterns: Patterns | None, kind: str | None
    ) -> None:
        self._lessons, self._patterns, self._kind = lessons, patterns, kind
        self._shapes = Shapes(replace(dialect, labels_are_steps=lessons.labels_are_steps))
        self._tables: dict[Header, Shapes] = {}
        self._context = Context()
        self._job = Job(lessons, self._context)
        self._election = Election(lessons)
        self._curve = Curve(lessons, self._context, self._job, self._election)
        self._rows = Rows()
        self._beside = Beside(self._rows)
        self._records = Records()
        self._bar = TrainerBar(lessons)
        self._events: list[Event] = []
        self._numbers: Sequence[int] = ()
        self._attempt = self._damaged = 0
        # Shortcuts for nearly all lines: the layouts of the curve's lines, those of its records' lines,
        # and the open record's rank, step and time.
        self._of_the_curve: set[Layout] = set()
        self._of_the_record: dict[Layout, Meanings] = {}
        self._record: tuple[int | None, float, float] | None = None

    def read(self, lines: list[bytes], numbers: Sequence[int], last: bool) -> list[Event]:
        self._numbers = numbers or self._numbers[-1:]
        shapes = b"\n".join(lines).translate(TO_SHAPE).split(b"\n")
        for index, line in enumerate(lines):
            if not line or (self._patterns and self._read_match(line, shapes[index], index)):
                continue
            plan = self._shapes.plans.get(shapes[index]) or self._plan(line, shapes[index])
            if plan.layout in self._of_the_curve:
                self._read_curve(plan, line, index)
            elif self._record and plan.layout in self._of_the_record and not self._is_anothers(plan, line):
                rank, step, time = self._record
                self._beside.add(rank, self._of_the_record[plan.layout], plan, line, (step, time, index))
            else:
                self._read_prints(plan, line, index)
        if last:
            self._place_dict(len(self._numbers) - 1 / _MAX_SEAMS)
        events, self._events = self._events + self._rows.flush(self._numbers), []
        if self._damaged:
            events.append(Damaged(self._damaged))
            self._damaged = 0
        return events + self._job.flush()

    def _plan(self, line: bytes, shape: bytes) -> Plan:
        if len(self._of_the_curve) + len(self._of_the_record) > _MAX_KNOWN_LAYOUTS:
            self._of_the_curve.clear()
            self._of_the_record.clear()
        return self._shapes.plan(line, shape, self._records.open)

    def _number(self, index: float) -> int:
        return self._numbers[int(index)]

    def _is_anothers(self, plan: Plan, line: bytes) -> bool:
        """Whether a line is of another rank than the record being read."""
        return plan.marked and self._record is not None and self._job.rank_of(plan, line) != self._record[0]

    def _read_match(self, line: bytes, shape: bytes, index: int) -> bool:
        """Read a line that one of the user's patterns matches. False if none does."""
        assert self._patterns
        groups = self._patterns.match(line)
        if not groups:
            return False
        plan = self._shapes.plan_of_match(line, shape, groups)
        if not self._patterns.give_loss:
            self._read_prints(self._plan(line, shape), line, index)
        if plan.layout.columns:
            self._read_line(plan, line, index + 1 - 1 / _MAX_SEAMS)
        return True

    def _read_prints(self, plan: Plan, line: bytes, index: float) -> None:
        for _ in range(_MAX_SEAMS - 1):
            if not plan.seam:
                self._read_line(plan, line, index)
                return
            prefix, seam = plan.seam
            first, line = line[:seam], line[:prefix] + line[seam:]
            self._read_line(self._plan(first, first.translate(TO_SHAPE)), first, index)
            plan, index = self._plan(line, line.translate(TO_SHAPE)), index + 1 / _MAX_SEAMS

    def _read_line(self, plan: Plan, line: bytes, index: float) -> None:
        layout, self._record = plan.layout, None
        if layout.blank:
            self._bar.wipe()
            return
        if plan.statements:
            self._curve.steady.clear()
            self._job.hear(plan, line, self._number(index), self._curve.step)
        if layout.header:
            self._begin_table(layout.header)
        self._damaged += layout.damaged
        self._curve.labels_are_ranks |= layout.bare_label and not layout.columns
        continues = self._records.continued_by(layout)
        if not continues:
            self._context.gap += not layout.columns and not layout.bar
            self._beside.end_record()
        if not layout.columns and layout.reach is None:
            return
        rank = self._records.rank_of_unmarked(layout) if continues else None
        rank = self._job.rank_of(plan, line) if plan.marked else rank
        if layout.reach is not None:
            self._note_counters(rank, plan, line, index)
        if layout.columns:
            self._read_columns(rank, plan, line, index, continues)

    def _note_counters(self, rank: int | None, plan: Plan, line: bytes, index: float) -> None:
        layout = plan.layout
        if plan.epoch and not plan.statements and not (layout.evaluating and plan.count):
            self._curve.note_epoch(
                number(line[plan.epoch]), number(line[plan.epochs]) if plan.epochs else None
            )
        if self._records.begin(rank, plan, line) and layout.untitled and plan.total:
            self._bar.draw(plan, line)
            self._place_dict(index)

    def _read_columns(self, rank: int | None, plan: Plan, line: bytes, index: float, continues: bool) -> None:
        heading = self._records.heading_of(rank, plan.layout) if continues else None
        evaluating = continues and self._records.evaluating
        if plan.layout.from_pattern or not (self._patterns and self._patterns.give_loss):
            above = heading.plan.layout if heading else None
            around = Surroundings(above, evaluating, self._bar.seen, self._context.epoch is not None)
            if source := self._election.admit(plan, line, self._number(index), around):
                self._name_the_format(above if above and not plan.layout.named else plan.layout)
                self._read_source(source, rank, plan, line, index, heading)
                return
        source, time = self._lessons.source, plan.time(line)
        borrowed = source.counter if source and source.borrowed else None
        if heading and heading.plan.layout.counter_word == borrowed and not heading.plan.layout.bar:
            meanings = None if plan.loss else meanings_beside(plan.layout, True, False, False)
            _, time = self._join_record(rank, heading, plan, meanings, index)
        if plan.evaluation:
            self._place_dict(index)
        step = self._curve.step_beside(rank, plan, line)
        self._beside.keep(rank, plan, line, index, step, time, continues, evaluating)

    def _read_source(
        self, source: Source, rank: int | None, plan: Plan, line: bytes, index: float, heading: Heading | None
    ) -> None:
        """Read a line of the curve, wherever its counter stands."""
        layout, line_number = plan.layout, self._number(index)
        if plan.host and rank is not None:
            self._job.greet(rank, line[plan.host].decode("latin-1"))
        if layout.bare_label and plan.task and not plan.count and not self._curve.labels_are_ranks:
            self._curve.watch_label(int(line[plan.task]))
        if source.counter == TRAINER_BAR:
            self._place_dict(index)
            if self._bar.hold(rank, plan, line):
                self._place_dict(index)
        elif source.counter and not source.borrowed:
            if plan.count and not plan.statements and not plan.host:
                self._of_the_curve.add(layout)
            self._read_curve(plan, line, index)
        elif heading:
            meanings = tuple(column.meaning for column in layout.columns)
            self._keep(rank, plan, line, index, *self._join_record(rank, heading, plan, meanings, index))
        elif source.counter and self._context.epoch is not None:
            step = self._curve.advance_epoch(rank, self._context.epoch, self._context.epochs, line_number)
            self._keep(rank, plan, line, index, step, plan.time(line))
        else:
            self._keep(
                rank, plan, line, index, self._curve.advance_reading(rank, line_number), plan.time(line)
            )

    def _read_curve(self, plan: Plan, line: bytes, index: float) -> None:
        time = plan.time(line)
        if placed := self._curve.step_on(plan, line, time):
            rank, step = placed
        else:
            rank = self._job.rank_of(plan, line) if plan.marked else None
            step = self._curve.advance(rank, plan, line, time, self._number(index))
        if self._records.headings:
            self._records.headings.clear()
            self._record = None
        self._keep(rank, plan, line, index, step, time)

    def _join_record(
        self, rank: int | None, heading: Heading, plan: Plan, meanings: Meanings | None, index: float
    ) -> tuple[float, float]:
        """The step and time of a line under a heading. With `meanings`, its like take the shortcut."""
        time = heading.plan.time(heading.line)
        if not heading.placed:
            heading.placed = True
            self._curve.advance(rank, heading.plan, heading.line, time, self._number(index))
            self._note_attempt(index)
        step = self._curve.steps.get(rank, math.nan)
        if not math.isnan(step) and not self._records.evaluating:
            self._record = rank, step, time
            if meanings and not plan.statements and not plan.evaluation:
                self._of_the_record[plan.layout] = meanings
        return step, time

    def _place_dict(self, index: float) -> None:
        if held := self._bar.release():
            rank, plan, line, count, total = held
            time, line_number = plan.time(line), self._number(index)
            step = self._curve.advance_count(rank, Reach.GLOBAL, True, count, total, None, time, line_number)
            self._keep(rank, plan, line, index, step, time)

    def _keep(
        self, rank: int | None, plan: Plan, line: bytes, index: float, step: float, time: float
    ) -> None:
        """Keep the readings of a line of the curve."""
        if math.isnan(step):
            return
        if self._curve.attempt != self._attempt:
            self._note_attempt(index)
        self._context.gap = 0
        records = self._records
        records.open, records.rank, records.evaluating = True, rank, False
        if self._beside.early:
            self._beside.release(step, index)
        batch = self._rows.batches.get((rank, plan.layout)) or self._beside.open_curve(rank, plan.layout)
        batch.heads += (step, time, index)
        batch.cells += plan.cells(line)
        if plan.evaluation:
            self._beside.keep_evaluation(rank, plan, line, index, step, time)

    def _note_attempt(self, index: float) -> None:
        if self._curve.attempt != self._attempt:
            self._attempt = self._curve.attempt
            self._events += [*self._rows.flush(self._numbers), Resumed(self._number(index))]

    def _name_the_format(self, layout: Layout) -> None:
        header = self._shapes.dialect.header
        if layout.from_pattern:
            self._job.format = "pattern"
        elif layout.named:
            self._job.format = layout.named.name
        elif layout.in_table and header:
            self._job.format = "csv" if header.is_csv else "table"
        else:
            self._job.format = self._kind or GENERAL

    def _begin_table(self, header: Header) -> None:
        if len(self._tables) >= _MAX_TABLES:
            self._tables.clear()
        if header not in self._tables:
            self._tables[header] = Shapes(replace(self._shapes.dialect, header=header))
        self._shapes = self._tables[header]
