"""What the reader's stages share: the current line, their place in the file, and what outlasts a reparse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from parsers.text.line.counters import BY_NAME, CounterChoice
from parsers.text.line.plans import LinePlan

# Larger counts are not steps, and would not fit the model's integers.
MAX_COUNT = 1e13
# After this many false totals or endings, a file's totals or endings are no longer believed.
MAX_FALSE_CLAIMS = 3
# Into a file, Rich draws its bar only once, when the program exits.
RICH_BAR = "━".encode()


def is_count(value: float) -> bool:
    return 0 <= value < MAX_COUNT and not value % 1


def to_number(text: bytes) -> float:
    return float(text.replace(b",", b""))


class RecordState(IntEnum):
    """What a line of nothing but named numbers would belong to. Such a line leaves the state as it is."""

    CLOSED = 0  # At the start, and after any other line. The only state that is false.
    TRAINING = 1  # After a training step's counter or loss.
    EVALUATION = 2  # After an evaluation's counter, or a title such as `Validation results:`.


class LogLine(Struct, gc=False):
    """A line that holds a counter or readings. A `Struct`, since one is made for nearly every line."""

    plan: LinePlan
    text: bytes
    time: float
    rank: int | None = None
    # Set for a line that continues a record: the line with the record's counter, and the record's kind.
    heading: "LogLine | None" = None
    record: RecordState = RecordState.CLOSED
    # Set for a heading once its counter has advanced the step.
    counted: bool = False

    def number(self, part: slice | None) -> float | None:
        return to_number(self.text[part]) if part else None

    def count(self) -> float | None:
        part = self.plan.count
        return round(to_number(self.text[part]) * self.plan.layout.counter_multiple, 3) if part else None

    def loss(self) -> float:
        """NaN for a line without one."""
        plan = self.plan
        return to_number(self.text[plan.place(plan.loss.span)]) if plan.loss else math.nan


def line_of(plan: LinePlan, text: bytes, rank: int | None = None) -> LogLine:
    return LogLine(plan, text, plan.time(text) if plan.time else math.nan, rank)


class NeedsReparse(Exception):
    """`LearnedFormat` has changed, so the file must be read again from its start."""


class LossKey(NamedTuple):
    """Identifies a kind of line that could be the loss series."""

    # The loss's printed name; empty for lines that have steps and no loss.
    name: str
    # The word for its counter; empty where there is none.
    counter: str
    # True where the counter stands on an earlier line.
    borrowed: bool = False
    # True for lines that are sentences, as a generated sample's are.
    sentence: bool = False


@dataclass
class LearnedFormat:
    """What is learned about a file, and kept for a reparse. Each field changes a bounded number of times."""

    loss_key: LossKey | None = None
    # `loss_key` cannot change up to this line, which keeps two kinds from replacing each other for ever.
    settled_until: int = 0
    labels_are_steps: bool = False
    # The step counter where it is not the one that the names point to, and what the user is told of that.
    counter: CounterChoice = BY_NAME
    counter_notice: str | None = None
    counter_settled_until: int = 0
    counter_changes: int = 0
    # Each loss takes the last step that was printed before it, whatever lines stand between them.
    distant_headings: bool = False
    # The lengths of loops that print like the training loop, between its passes.
    side_totals: set[float] = field(default_factory=set)
    # The steps between two lines of a counter that is rounded from the file's first line on.
    rounded_stride: float = 0.0
    # Up to this line, a counter that goes back is another process's block of buffered lines.
    blocks_until: int = 0
    # Kinds of line whose counter does not tell their readings apart, so that they are only numbered.
    numbered: set[LossKey] = field(default_factory=set)
    # The Trainer's dicts arrive in bursts, far behind its bar.
    dicts_lag: bool = False
    # The training bar also counts the validation's batches.
    bar_counts_validation: bool = False
    # The loss takes several negative values, so a whole one is no pipeline stage's placeholder.
    loss_is_negative: bool = False
    ranks_per_node: int = 1
    # The log gives several numbers of nodes, or of processes on each.
    nodes_are_unclear: bool = False
    # Totals that the steps went past, and lines that announced an end that did not come.
    false_totals: set[float] = field(default_factory=set)
    false_endings: list[int] = field(default_factory=list)
    false_failures: list[int] = field(default_factory=list)


@dataclass
class ReaderState:
    """Where the reader is, and what the lines between the readings have said."""

    learned: LearnedFormat
    # Only the user's patterns may give the loss.
    loss_from_patterns: bool
    # The chunk's line numbers, and the current line's index among them. Later prints on it add a fraction.
    line_numbers: Sequence[int] = ()
    index: float = 0
    # Counts of the lines that told of a resume, and of any start-up.
    resumes: int = 0
    launches: int = 0
    # The step that a line has named as that of the resume, until the attempt begins.
    resumes_at: int | None = None
    # The latest epoch, and the number of epochs, on any line.
    epoch: float | None = None
    epochs: float | None = None
    # Lines without a reading since the last loss of any rank, and whether there was any line at all.
    gap: int = 0
    interrupted: bool = False
    # The bare numbers in front of the lines are known to be a launcher's labels, not steps.
    labels_are_ranks: bool = False

    @property
    def line_number(self) -> int:
        return self.line_numbers[int(self.index)]
