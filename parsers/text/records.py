"""Tracks which lines continue a record that an earlier line, with a counter, opened."""

from dataclasses import dataclass

from parsers.text.layout import Layout
from parsers.text.shapes import Plan


@dataclass
class Heading:
    """A line with a counter and no loss, whose loss may follow on a line of its own."""

    plan: Plan
    line: bytes
    placed: bool = False


class Records:
    def __init__(self) -> None:
        self.open = False
        self.rank: int | None = None
        # The record is under a heading such as `Validation results:`.
        self.evaluating = False
        self.headings: dict[int | None, Heading] = {}

    def continued_by(self, layout: Layout) -> bool:
        """Whether a line continues the open record. One that does not, ends it."""
        if self.open and layout.reach is None and layout.only_pairs:
            return True
        self.open, self.evaluating = False, layout.evaluating and not layout.bar
        if not layout.columns and layout.reach is None:
            self.open = self.evaluating
            self.headings.clear()
        return False

    def rank_of_unmarked(self, layout: Layout) -> int | None:
        """A logger marks only the first line of a message with its rank."""
        return self.rank if layout.indented or self.rank in self.headings else None

    def begin(self, rank: int | None, plan: Plan, line: bytes) -> bool:
        """Open a record with a line that has a counter. True if the line is a heading."""
        self.open, self.rank = True, rank
        self.headings.pop(rank, None)
        if plan.count and not plan.loss and not plan.layout.evaluating:
            self.headings[rank] = Heading(plan, line)
        return rank in self.headings

    def heading_of(self, rank: int | None, layout: Layout) -> Heading | None:
        heading = self.headings.get(rank)
        # What follows a bar is a summary, unless it is indented: then it is the bar's own, wrapped.
        return None if heading and heading.plan.layout.bar and not layout.indented else heading
