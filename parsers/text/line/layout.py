"""What the analysis of a line is given, and what it finds."""

from dataclasses import dataclass, field
from functools import cached_property

from parsers import names
from parsers.formats import NamedFormat
from parsers.lines.prefixes import Span
from parsers.text.line.columns import ValueColumn
from parsers.text.line.counters import (
    BY_NAME,
    Candidate,
    CounterChoice,
    CounterKind,
)
from parsers.text.line.tables import TableHeader


@dataclass(frozen=True)
class Dialect:
    """What is known of a file that changes how its lines read."""

    named_formats: bool = True
    json_lines: bool = False
    # A bare number in front of a line is its step, not a launcher's label.
    labels_are_steps: bool = False
    counter: CounterChoice = BY_NAME
    header: TableHeader | None = None


@dataclass(eq=False)
class LineLayout:
    """Where the parts of a line lie, and what they are."""

    # Any of: count, total, epoch, epochs, rank, task, local_rank, node, host, unix_time, wrapped_name.
    spans: dict[str, Span | None] = field(default_factory=dict)
    # The parts of its dated timestamp, if it has one.
    stamp: list[Span] = field(default_factory=list)
    columns: list[ValueColumn] = field(default_factory=list)
    statements: dict[str, Span] = field(default_factory=dict)
    # Names that hold digits, which tell apart lines of one shape.
    numbered_names: list[Span] = field(default_factory=list)
    counter_kind: CounterKind | None = None
    counter_word: str = ""
    # What the counter's suffix stands for, as in `10K`.
    counter_multiple: float = 1.0
    # The numbers that could be the step, and the one that the names point to.
    candidates: list[Candidate] = field(default_factory=list)
    by_name: Candidate | None = None
    format: NamedFormat | None = None
    # The header that this line is, or the one that it is a row under.
    header: TableHeader | None = None
    table: TableHeader | None = None
    bar: bool = False
    untitled_bar: bool = False
    # It opens with a bare number, which is srun's label or a step.
    bare_label: bool = False
    # The line's counters, or the line as a heading, belong to an evaluation.
    evaluating: bool = False
    # Nothing but named numbers, so it can be one line of a longer record.
    only_pairs: bool = False
    # Its loss is a whole number without a counter, which can continue a series but not begin one.
    may_be_setting: bool = False
    # Its numbers stand among the words of a sentence, so that only a loss is taken from it.
    sentence: bool = False
    indented: bool = False
    trainer_dict: bool = False
    from_pattern: bool = False
    decimal_comma: bool = False
    blank: bool = False
    damaged: bool = False

    def column(self, name: str) -> ValueColumn | None:
        return next((column for column in self.columns if column.meaning.name == name), None)

    # These three are for a finished layout.

    @cached_property
    def loss(self) -> ValueColumn | None:
        return self.column(names.LOSS)

    @cached_property
    def eval_loss(self) -> ValueColumn | None:
        return self.column(names.EVAL_LOSS)

    @cached_property
    def only_counts(self) -> bool:
        """It is a bar that shows nothing but its position and its rate."""
        has_more = any(column.meaning.name != names.STEP_S for column in self.columns)
        is_plain = not (has_more or self.evaluating or self.statements or self.format or self.table)
        return self.bar and self.counter_kind is CounterKind.BATCH and is_plain
