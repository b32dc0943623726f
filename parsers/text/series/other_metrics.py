"""The evaluation loss, and the readings on lines outside the loss series."""

import math
import re
from functools import lru_cache

from parsers import names
from parsers.text.line.columns import ValueColumn, demoted
from parsers.text.line.layout import LineLayout
from parsers.text.series.rows import Meanings, RowBuffer
from parsers.text.series.state import LogLine, RecordState, is_count, to_number
from parsers.vocabulary import Meaning, is_evaluation

# Without one of these words, a memory figure on a start-up line may be the device's capacity.
_MEMORY_IN_USE = re.compile("alloc(?!ate(?!d))|usage|used|peak|reserved")
# Enough for the longest first record, and a bound on a file that never has a step.
_MAX_EARLY_LINES = 4096


class OtherMetrics:
    """Keeps the readings of lines outside the loss series, and holds back those before the first step."""

    def __init__(self, rows: RowBuffer) -> None:
        self._rows = rows
        # The first record's lines, the last evaluation and the last memory figure, each with its own step.
        self.early: dict[object, tuple[LogLine, Meanings, float]] = {}
        self._early_record: list[object] = []
        self._eval_priority = 0
        self._eval_in_bar: dict[int | None, bytes] = {}

    def add(self, line: LogLine, step: float) -> None:
        """`step` is NaN before the first step."""
        early = math.isnan(step)
        meanings = other_meanings(line.plan.layout, line.record, early)
        if any(meanings) and not early:
            self._rows.add(line.plan, line.text, meanings, (line.rank, step, line.time))
        elif any(meanings) and len(self.early) < _MAX_EARLY_LINES:
            self.early[line.rank, meanings] = line, meanings, math.inf
            if line.record:
                self._early_record.append((line.rank, meanings))
        if line.plan.eval_loss:
            self.add_eval_loss(line, line.plan.eval_loss, step)

    def add_eval_loss(self, line: LogLine, column: ValueColumn, step: float) -> None:
        plan, layout = line.plan, line.plan.layout
        cell = plan.cells(line.text)[layout.columns.index(column)]
        if layout.bar and plan.loss:
            # A training bar shows the last evaluation's loss until the next.
            if self._eval_in_bar.get(line.rank) == cell:
                return
            self._eval_in_bar[line.rank] = cell
        if math.isnan(step) and not to_number(cell):
            return
        self._eval_priority = max(self._eval_priority, column.meaning.priority)
        meaning = (column if column.meaning.priority == self._eval_priority else demoted(column)).meaning
        meanings = tuple(meaning if each is column else None for each in layout.columns)
        if math.isnan(step):
            own = to_number(line.text[plan.count]) if plan.count and not layout.bar else math.inf
            self.early[line.rank, meaning.name] = line, meanings, own
        else:
            self._rows.add(line.plan, line.text, meanings, (line.rank, step, line.time))

    def drop_early_record(self) -> None:
        """The lines since the last heading were not the first record after all."""
        while self._early_record:
            self.early.pop(self._early_record.pop(), None)

    def add_early(self, first_step: float) -> None:
        """Keep what was held back, at the first step or at an earlier one of its own."""
        for line, meanings, own in self.early.values():
            step = min(first_step, own) if is_count(own) else first_step
            self._rows.add(line.plan, line.text, meanings, (line.rank, step, math.nan))
        self.early.clear()
        self._early_record.clear()


@lru_cache(maxsize=1024)
def other_meanings(layout: LineLayout, record: RecordState, early: bool) -> Meanings:
    """What each column means on a line outside the loss series; None for one that is no reading."""
    evaluating = record is RecordState.EVALUATION

    def of(column: ValueColumn) -> Meaning | None:
        meaning, name = column.meaning, column.meaning.name
        is_loss = name == names.LOSS
        if name == names.EVAL_LOSS or layout.sentence:
            return None
        if layout.from_pattern:
            return demoted(column).meaning if is_loss else meaning
        if evaluating and not is_evaluation(name):
            return meaning._replace(name=names.EVAL_LOSS) if is_loss else Meaning(f"eval_{column.own_name}")
        if name == names.VRAM_BYTES and not record:
            in_use = layout.format or _MEMORY_IN_USE.search(column.own_name)
            return meaning if in_use or (layout.only_pairs and not early) else None
        # A bar without a loss may count anything: files, shards, samples to generate.
        counted = layout.counter_kind is not None and not (layout.bar and not layout.column(names.LOSS))
        on_a_step = counted and (layout.only_pairs or layout.table)
        is_result = (is_loss and not layout.may_be_setting) or name in names.RATES or is_evaluation(name)
        summary = layout.only_pairs and not evaluating and is_result
        if not (record or (not early and (on_a_step or summary))) or (layout.bar and name == names.STEP_S):
            return None
        return demoted(column).meaning if is_loss else meaning

    return tuple(map(of, layout.columns))
