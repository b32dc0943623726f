"""One pass over a text log: sends each line to the curve, to the readings beside it, or to the job's facts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from parsers import names
from parsers.events import Damaged, Event, Resumed
from parsers.formats import GENERAL
from parsers.patterns import Patterns
from parsers.text.axis import Context
from parsers.text.beside import Beside, Meanings, meanings_beside
from parsers.text.counters import Reach
from parsers.text.curve import Curve
from parsers.text.job import Job, number
from parsers.text.layout import Dialect, Layout
from parsers.text.lessons import Election, Lessons, Relearned, Source
from parsers.text.rows import Rows
from parsers.text.shapes import TO_SHAPE, Plan, Shapes
from parsers.text.tables import Header
from parsers.text.trainer_bar import TrainerBar

# Readings that show that a line with a step is about training, though it has no loss.
_SIGNS_OF_TRAINING = {names.EVAL_LOSS, names.LR, names.GRAD_NORM, names.TOKENS_PER_S, names.SAMPLES_PER_S}
_SIGNS_OF_TRAINING |= {names.TOKENS_PER_S_PER_DEVICE, "train_time"}
# No stream is shared by so many writers at once; a line with more seams is not a log's.
_MAX_SEAMS = 64
# These bound the memory that a log of ever new lines can take.
_MAX_TABLES, _MAX_KNOWN_LAYOUTS = 16, 20_000
_TRAINER_BAR = "bar"


class Reader:
    """Raises Relearned where a line changes what earlier ones mean."""

    def __init__(
        self, dialect: Dialect, lessons: Lessons, patterns: Patterns | None, kind: str | None
    ) -> None:
        self._lessons, self._patterns, self._kind = lessons, patterns, kind
        self._shapes = Shapes(replace(dialect, labels_are_steps=lessons.labels_are_steps))
        self._tables: dict[Header | None, Shapes] = {}
        self._context = Context()
        self._job = Job(lessons, self._context)
        self._election = Election(lessons)
        self._curve = Curve(lessons, self._context, self._job, self._election)
        self._rows = Rows()
        self._beside = Beside(self._rows)
        self._bar = TrainerBar()
        self._events: list[Event] = []
        self._numbers: Sequence[int] = ()
        self._attempt = 0
        self._damaged = 0
        # Layouts known to be lines of the curve with a counter of their own.
        self._of_the_curve: set[Layout] = set()
        # Layouts known to be lines of the curve's records; and the open record's rank, step and time.
        self._of_the_record: dict[Layout, Meanings] = {}
        self._record: tuple[int | None, float, float] | None = None
        # The line that opened the record being read, by rank, and whether its step is placed yet.
        self._headings: dict[int | None, tuple[Plan, bytes, bool]] = {}
        self._in_record = False
        self._record_rank: int | None = None
        self._evaluating = False
        # A Trainer's dict that waits for the bar's next draw, and the last one placed.
        self._waiting: tuple[int | None, Plan, bytes] | None = None
        self._last_dict: tuple[float, bytes] | None = None

    def read(self, lines: list[bytes], numbers: Sequence[int], last: bool) -> list[Event]:
        self._numbers = numbers or self._numbers[-1:]
        if len(self._of_the_curve) + len(self._of_the_record) > _MAX_KNOWN_LAYOUTS:
            self._of_the_curve.clear()
            self._of_the_record.clear()
        shapes = b"\n".join(lines).translate(TO_SHAPE).split(b"\n")
        for index, line in enumerate(lines):
            if not line:
                continue
            if self._patterns and self._read_match(line, shapes[index], index):
                continue
            plan = self._shapes.plans.get(shapes[index]) or self._shapes.plan(line, shapes[index])
            if plan.layout in self._of_the_curve:
                self._read_curve(plan, line, index)
            elif self._record and plan.layout in self._of_the_record and not self._is_anothers(plan, line):
                rank, step, time = self._record
                self._beside.add(rank, self._of_the_record[plan.layout], plan, line, (step, time, index))
            elif plan.seam:
                self._read_apart(plan, line, index)
            else:
                self._read_line(plan, line, index)
        if last and self._waiting:
            self._place_dict(len(self._numbers) - 1)
        events, self._events = self._events + self._rows.flush(self._numbers), []
        if self._damaged:
            events.append(Damaged(self._damaged))
            self._damaged = 0
        return events + self._job.flush()

    def _read_curve(self, plan: Plan, line: bytes, index: int) -> None:
        time = plan.time(line)
        if placed := self._curve.step_on(plan, line, time):
            rank, step = placed
        else:
            rank = self._job.rank_of(plan, line) if plan.marked else None
            step = self._curve.advance(rank, plan, line, time, self._numbers[index])
        if self._headings:
            self._headings.clear()
            self._record = None
        self._keep(rank, plan, line, index, step, time)

    def _is_anothers(self, plan: Plan, line: bytes) -> bool:
        """Whether a line is of another rank than the record being read."""
        return plan.marked and self._record is not None and self._job.rank_of(plan, line) != self._record[0]

    def _read_match(self, line: bytes, shape: bytes, index: int) -> bool:
        """Read a line by the user's patterns. True if that leaves nothing for the general reader."""
        assert self._patterns
        groups = self._patterns.match(line)
        if not groups:
            return False
        plan = self._shapes.plan_of_match(line, shape, groups)
        if not plan.loss and not self._patterns.give_loss:
            self._read_apart(self._shapes.plan(line, shape), line, index)
        if plan.layout.columns:
            self._read_line(plan, line, index)
        return True

    def _read_apart(self, plan: Plan, line: bytes, index: int) -> None:
        for _ in range(_MAX_SEAMS):
            if not plan.seam:
                self._read_line(plan, line, index)
                return
            prefix, seam = plan.seam
            first, line = line[:seam], line[:prefix] + line[seam:]
            self._read_line(self._shapes.plan(first, first.translate(TO_SHAPE)), first, index)
            plan = self._shapes.plan(line, line.translate(TO_SHAPE))

    def _read_line(self, plan: Plan, line: bytes, index: int) -> None:
        layout, self._record = plan.layout, None
        if layout.blank:
            self._bar.wipe()
            return
        if plan.statements:
            self._curve.steady.clear()
            self._job.hear(plan, line, self._numbers[index], self._curve.step)
        if layout.header:
            self._begin_table(layout.header)
        self._damaged += layout.damaged
        self._curve.labels_are_ranks |= layout.bare_label and not layout.columns
        continues = self._in_record and layout.reach is None and layout.only_pairs
        if not continues:
            self._in_record, self._evaluating = False, layout.evaluating and not layout.bar
            self._context.gap += not layout.columns and not layout.bar
            self._beside.end_record()
        if not layout.columns and layout.reach is None:
            self._in_record = self._evaluating
            self._headings.clear()
            return
        inherits = continues and (layout.indented or self._record_rank in self._headings)
        rank = self._job.rank_of(plan, line) if plan.marked else self._record_rank if inherits else None
        if layout.reach is not None:
            self._note_counters(rank, plan, line, index)
        if layout.columns and not self._try_as_curve(rank, plan, line, index, continues):
            self._keep_beside(rank, plan, line, index, continues)

    def _note_counters(self, rank: int | None, plan: Plan, line: bytes, index: int) -> None:
        layout = plan.layout
        if plan.epoch and not plan.statements and not (layout.evaluating and plan.count):
            if self._context.epoch != (epoch := number(line[plan.epoch])):
                self._context.epoch = epoch
                self._curve.steady.clear()
            if plan.epochs:
                self._context.epochs = number(line[plan.epochs])
        self._in_record, self._record_rank = True, rank
        self._headings.pop(rank, None)
        if plan.count and not plan.loss and not layout.evaluating:
            self._headings[rank] = plan, line, False
            if layout.bar and plan.total and layout.untitled:
                self._bar.draw(plan, line)
                if self._waiting:
                    self._place_dict(index)

    def _try_as_curve(self, rank: int | None, plan: Plan, line: bytes, index: int, continues: bool) -> bool:
        """Keep the line as one of the curve's, if it is."""
        layout = plan.layout
        heading = self._headings.get(rank) if continues else None
        if heading and heading[0].layout.bar and not layout.indented:
            heading = None
        candidate = self._source_of(plan, line, heading[0] if heading else None, continues)
        if candidate is None:
            return False
        source, reach, position = candidate
        grade = plan.loss.meaning.grade if plan.loss else 0
        self._election.seat(source, layout, reach, grade)
        if source != self._lessons.source and not self._election.challenge(
            source, grade, position, self._numbers[index]
        ):
            return False
        self._name_the_format(heading[0].layout if heading and not layout.named else layout)
        if plan.host and rank is not None:
            self._job.greet(rank, line[plan.host].decode("latin-1"))
        if layout.bare_label and plan.task and not plan.count and not self._curve.labels_are_ranks:
            self._curve.watch_label(int(line[plan.task]))
        time = plan.time(line)
        if source.counter == _TRAINER_BAR:
            self._take_dict(rank, plan, line, index)
            return True
        if not source.borrowed and source.counter:
            if plan.count and not plan.statements:
                self._of_the_curve.add(layout)
            self._read_curve(plan, line, index)
            return True
        if heading:
            step, time = self._place_heading(rank, index), heading[0].time(heading[1])
            self._join_record(rank, plan, step, time, tuple(column.meaning for column in layout.columns))
        elif source.counter and self._context.epoch is not None:
            step = self._curve.advance_epoch(
                rank, self._context.epoch, self._context.epochs, self._numbers[index]
            )
        else:
            step = self._curve.advance_reading(rank, self._numbers[index])
        self._keep(rank, plan, line, index, step, time)
        return True

    def _source_of(
        self, plan: Plan, line: bytes, heading: Plan | None, continues: bool
    ) -> tuple[Source, Reach | None, object] | None:
        """The source that a line belongs to, its counter's reach, and a value that changes with its counter."""
        layout = plan.layout
        if self._patterns and self._patterns.give_loss and not layout.from_pattern:
            return None
        position = line[plan.count] if plan.count else None
        if not plan.loss:
            signs = {column.meaning.name for column in layout.columns} & _SIGNS_OF_TRAINING
            counted = layout.reach in (Reach.STEP, Reach.GLOBAL) and not (
                layout.evaluating and plan.total and layout.bar
            )
            if (counted and (signs or layout.from_pattern)) or (
                layout.reach is Reach.EPOCH and names.EVAL_LOSS in signs
            ):
                return Source("", layout.counter_word), layout.reach, position
            return None
        name = plan.loss.own_name
        if layout.reach is not None:
            return Source(name, layout.counter_word), layout.reach, position
        if (
            continues
            and self._evaluating
            and Source(name, "") != self._lessons.source
            and "train" not in name
        ):
            return None
        if layout.trainer_dict:
            with_bar = self._bar.seen and Source(name, _TRAINER_BAR, True) not in self._lessons.numbered
            return (
                (Source(name, _TRAINER_BAR, True), Reach.STEP, None)
                if with_bar
                else (Source(name, ""), None, None)
            )
        if heading:
            return Source(name, heading.layout.counter_word, True), heading.layout.reach, None
        if self._context.epoch is not None and Source(name, "") != self._lessons.source:
            return Source(name, "epoch", True), Reach.EPOCH, None
        return Source(name, ""), None, None

    def _place_heading(self, rank: int | None, index: int) -> float:
        plan, line, placed = self._headings[rank]
        if not placed:
            self._headings[rank] = plan, line, True
            self._curve.advance(rank, plan, line, plan.time(line), self._numbers[index])
            self._note_attempt(index)
        return self._curve.steps.get(rank, math.nan)

    def _join_record(
        self, rank: int | None, plan: Plan, step: float, time: float, meanings: Meanings
    ) -> None:
        if not math.isnan(step) and not self._evaluating:
            self._record = rank, step, time
            if not plan.statements and not plan.evaluation:
                self._of_the_record[plan.layout] = meanings

    def _take_dict(self, rank: int | None, plan: Plan, line: bytes, index: int) -> None:
        if self._waiting:
            self._place_dict(index)
        self._waiting = rank, plan, line
        if self._bar.redraws if self._lessons.dicts_lag else not self._bar.may_be_stale():
            self._place_dict(index)

    def _place_dict(self, index: int) -> None:
        assert self._waiting and self._lessons.source
        (rank, plan, line), self._waiting = self._waiting, None
        count, total = self._bar.position()
        if self._lessons.dicts_lag:
            if not self._bar.redraws:
                self._lessons.numbered.add(self._lessons.source)
                self._lessons.source = None
                raise Relearned
            count, total = self._bar.redraws.popleft()
        elif self._last_dict and self._last_dict[0] == count and self._last_dict[1] != plan.cells(line)[0]:
            self._lessons.dicts_lag = True
            raise Relearned
        self._last_dict = count, plan.cells(line)[0]
        time = plan.time(line)
        step = self._curve.advance_count(
            rank, Reach.GLOBAL, True, count, total, None, time, self._numbers[index]
        )
        self._keep(rank, plan, line, index, step, time)

    def _keep(self, rank: int | None, plan: Plan, line: bytes, index: int, step: float, time: float) -> None:
        """Keep the readings of a line of the curve."""
        if step != step:
            return
        if self._curve.attempt != self._attempt:
            self._note_attempt(index)
        self._context.gap = 0
        self._in_record, self._record_rank, self._evaluating = True, rank, False
        if self._beside.early:
            self._beside.release(step, index)
        batch = self._rows.batches.get((rank, plan.layout)) or self._beside.open_curve(rank, plan.layout)
        batch.heads += (step, time, index)
        batch.cells += plan.cells(line)
        if plan.evaluation:
            self._beside.keep_evaluation(rank, plan, line, index, step, time)

    def _keep_beside(self, rank: int | None, plan: Plan, line: bytes, index: int, continues: bool) -> None:
        source, heading = self._lessons.source, self._headings.get(rank) if continues else None
        time = plan.time(line)
        if heading and source and source.borrowed and source.counter == heading[0].layout.counter_word:
            if not heading[0].layout.bar:
                step = self._place_heading(rank, index)
                time = heading[0].time(heading[1])
                if not plan.loss:
                    self._join_record(
                        rank, plan, step, time, meanings_beside(plan.layout, True, False, False)
                    )
        if self._waiting and plan.evaluation:
            self._place_dict(index)
        step = self._curve.step_beside(rank, plan, line)
        self._beside.keep(rank, plan, line, index, step, time, continues, continues and self._evaluating)

    def _note_attempt(self, index: int) -> None:
        if self._curve.attempt != self._attempt:
            self._attempt = self._curve.attempt
            self._events += [*self._rows.flush(self._numbers), Resumed(self._numbers[index])]

    def _name_the_format(self, layout: Layout) -> None:
        table = self._shapes.dialect.header if layout.in_table else None
        general = self._kind or (("csv" if table.is_csv else "table") if table else GENERAL)
        self._job.format = (
            "pattern" if layout.from_pattern else layout.named.name if layout.named else general
        )

    def _begin_table(self, header: Header) -> None:
        if len(self._tables) >= _MAX_TABLES:
            self._tables.clear()
        if header not in self._tables:
            self._tables[header] = Shapes(replace(self._shapes.dialect, header=header))
        self._shapes = self._tables[header]
