"""Records of several lines, such as a line with a step and then one line for each metric."""

from parsers.text.line.counters import CounterKind
from parsers.text.line.layout import LineLayout
from parsers.text.series.rows import Meanings, RowStart
from parsers.text.series.state import LogLine, RecordState


class OpenRecord:
    """The record that the next line may continue."""

    def __init__(self) -> None:
        self.state = RecordState.CLOSED
        self.rank: int | None = None
        # By rank: a line with a counter and no loss, whose loss may follow on a line of its own.
        self.headings: dict[int | None, LogLine] = {}
        # The last heading with a step, until a loss follows it. Other lines do not end it.
        self.distant: LogLine | None = None
        # For the reader's shortcut: the record's rank, step and time, and the layouts of earlier such lines.
        self.row: RowStart | None = None
        self.known_layouts: dict[LineLayout, Meanings] = {}

    def continued_by(self, layout: LineLayout) -> bool:
        """Whether a line continues the open record. One that does not, ends it."""
        if (
            self.state
            and layout.counter_kind is None
            and not layout.trainer_dict
            and (layout.only_pairs or self._is_under_heading(layout))
        ):
            return True
        self.state = RecordState.CLOSED
        if not layout.columns and layout.counter_kind is None:
            self.state = RecordState.EVALUATION if layout.evaluating and not layout.bar else self.state
            self.headings.clear()
        return False

    def _is_under_heading(self, layout: LineLayout) -> bool:
        """An indented line belongs to the counter above it, also if its value is no number."""
        heading = self.headings.get(self.rank)
        is_item = layout.indented and not layout.sentence and not layout.evaluating
        return bool(heading and is_item and not heading.plan.layout.indented)

    def begin(self, line: LogLine) -> bool:
        """Open a record with a line that has a counter. True if the line is a heading."""
        layout, self.rank = line.plan.layout, line.rank
        self.state = RecordState.EVALUATION if layout.evaluating and not layout.bar else RecordState.TRAINING
        self.headings.pop(line.rank, None)
        if line.plan.count and not line.plan.loss and not layout.evaluating:
            self.headings[line.rank] = line
            if layout.counter_kind is not CounterKind.BATCH and not layout.bar:
                self.distant = line
        return line.rank in self.headings

    def join(self, line: LogLine) -> None:
        """Give a line that continues the record its rank and its heading."""
        indented = line.plan.layout.indented
        line.record = self.state
        # A logger marks only the first line of a message with its rank.
        if not line.plan.has_rank and (indented or self.rank in self.headings):
            line.rank = self.rank
        # What follows a bar is a summary, unless it is indented: then it is the bar's own, wrapped.
        if (heading := self.headings.get(line.rank)) and (indented or not heading.plan.layout.bar):
            line.heading = heading
