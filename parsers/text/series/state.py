"""What the reader's stages share: the line that passes through them, and their place in the file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from parsers.text.line.plans import LinePlan
from parsers.text.series.learned import LearnedFormat

# Larger counts are not steps, and would not fit the model's integers.
MAX_COUNT = 1e13


def is_count(value: float) -> bool:
    return 0 <= value < MAX_COUNT and not value % 1


def to_number(text: bytes) -> float:
    return float(text.replace(b",", b""))


class LogLine:
    """A line that holds a counter or readings."""

    # Set for a line that continues a record: the line with the record's counter, and the record's kind.
    heading: "LogLine | None" = None
    in_record = in_evaluation = False
    # Set for a heading once its counter has advanced the step.
    counted = False

    def __init__(self, plan: LinePlan, text: bytes, rank: int | None = None) -> None:
        self.plan, self.text, self.rank = plan, text, rank
        self.time = plan.time(text) if plan.time else math.nan

    def number(self, part: slice | None) -> float | None:
        return to_number(self.text[part]) if part else None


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
    # The latest epoch, and the number of epochs, on any line.
    epoch: float | None = None
    epochs: float | None = None
    # Lines since the last loss of any rank.
    gap: int = 0
    # The bare numbers in front of the lines are known to be a launcher's labels, not steps.
    labels_are_ranks: bool = False

    @property
    def line_number(self) -> int:
        return self.line_numbers[int(self.index)]
