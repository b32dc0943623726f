"""Decides which numbers beside the training loss are readings, and keeps them."""

import math
import re
from dataclasses import replace
from functools import lru_cache

from parsers import names
from parsers.text.columns import Column, demoted
from parsers.text.job import is_count, number
from parsers.text.layout import Layout
from parsers.text.rows import Batch, Rows
from parsers.text.shapes import Plan
from parsers.vocabulary import Meaning, is_evaluation

_RATES = {
    names.TOKENS_PER_S,
    names.TOKENS_PER_S_PER_DEVICE,
    names.SAMPLES_PER_S,
    names.SAMPLES_PER_S_PER_DEVICE,
}
# Start-up lines state a device's capacity in the same words as its use, but for these.
_MEMORY_IN_USE = re.compile("alloc|usage|used|peak|reserved")
# Enough for the longest first record, and a bound on a file that never has a step.
_MAX_EARLY_LINES = 4096

Meanings = tuple[Meaning | None, ...]


class Beside:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        # What was printed before the first step, and is kept with it: the lines of its record, and
        # the last evaluation and memory figure.
        self.early: dict[object, tuple[int | None, Meanings, tuple[bytes, ...], float]] = {}
        self._early_record: list[object] = []
        self._evaluation_grade = 0
        self._shown: dict[int | None, bytes] = {}

    def open_curve(self, rank: int | None, layout: Layout) -> Batch:
        """The batch for a line of the curve, less its evaluation loss."""
        meanings = [None if each.meaning.name == names.EVAL_LOSS else each.meaning for each in layout.columns]
        return self._rows.open((rank, layout), rank, meanings, layout.decimal_comma)

    def keep(
        self,
        rank: int | None,
        plan: Plan,
        line: bytes,
        index: float,
        step: float,
        time: float,
        in_record: bool,
        evaluating: bool,
    ) -> None:
        """Keep what counts of a line that is not of the curve. `step` is NaN before the first step."""
        early = math.isnan(step)
        meanings = meanings_beside(plan.layout, in_record, evaluating, early)
        if any(meanings):
            if not early:
                self._add(rank, meanings, plan.cells(line), (step, time, index), plan.layout.decimal_comma)
            elif len(self.early) < _MAX_EARLY_LINES:
                self.early[rank, meanings] = rank, meanings, plan.cells(line), math.inf
                if in_record:
                    self._early_record.append((rank, meanings))
        if plan.evaluation:
            self.keep_evaluation(rank, plan, line, index, step, time)

    def add(
        self, rank: int | None, meanings: Meanings, plan: Plan, line: bytes, head: tuple[float, float, float]
    ) -> None:
        """Keep a line of the curve's record, whose meanings are settled."""
        key = (rank, plan.layout, "record")
        batch = self._rows.batches.get(key) or self._rows.open(key, rank, meanings, plan.layout.decimal_comma)
        batch.heads += head
        batch.cells += plan.cells(line)

    def keep_evaluation(
        self, rank: int | None, plan: Plan, line: bytes, index: float, step: float, time: float
    ) -> None:
        layout, column = plan.layout, plan.evaluation
        assert column
        cell = plan.cells(line)[layout.columns.index(column)]
        if layout.bar and plan.loss:
            # A training bar shows the last evaluation's loss until the next.
            if self._shown.get(rank) == cell:
                return
            self._shown[rank] = cell
        if math.isnan(step) and not number(cell):
            return
        self._evaluation_grade = max(self._evaluation_grade, column.meaning.grade)
        meaning = (
            column.meaning if column.meaning.grade == self._evaluation_grade else demoted(column).meaning
        )
        if math.isnan(step):
            own = number(line[plan.count]) if plan.count and not layout.bar else math.inf
            cell = cell.replace(b",", b".") if layout.decimal_comma else cell
            self.early[rank, meaning.name] = rank, (meaning,), (cell,), own
        else:
            self._add(rank, (meaning,), (cell,), (step, time, index), layout.decimal_comma)

    def end_record(self) -> None:
        """The lines since the last heading were not the first record after all."""
        for key in self._early_record:
            self.early.pop(key, None)
        self._early_record.clear()

    def release(self, step: float, index: float) -> None:
        for rank, meanings, cells, own_step in self.early.values():
            self._add(
                rank,
                meanings,
                cells,
                (min(step, own_step) if is_count(own_step) else step, math.nan, index),
                False,
            )
        self.early.clear()
        self._early_record.clear()

    def _add(
        self,
        rank: int | None,
        meanings: Meanings,
        cells: tuple[bytes, ...],
        head: tuple[float, float, float],
        decimal_comma: bool,
    ) -> None:
        key = (rank, meanings, decimal_comma)
        batch = self._rows.batches.get(key) or self._rows.open(key, rank, meanings, decimal_comma)
        batch.heads += head
        batch.cells += cells


@lru_cache(maxsize=1024)
def meanings_beside(layout: Layout, in_record: bool, evaluating: bool, early: bool) -> Meanings:
    return tuple(_meaning(column, layout, in_record, evaluating, early) for column in layout.columns)


def _meaning(
    column: Column, layout: Layout, in_record: bool, evaluating: bool, early: bool
) -> Meaning | None:
    meaning, name = column.meaning, column.meaning.name
    if name == names.EVAL_LOSS:
        return None
    if layout.from_pattern:
        return demoted(column).meaning if name == names.LOSS else meaning
    if evaluating and not is_evaluation(name):
        if name == names.LOSS:
            return replace(meaning, name=names.EVAL_LOSS)
        return Meaning(f"eval_{column.own_name}")
    if name == names.VRAM_BYTES and not in_record:
        in_use = layout.named or _MEMORY_IN_USE.search(column.own_name)
        return meaning if in_use or (layout.only_pairs and not early) else None
    # A bar without a loss may count anything: files, shards, samples to generate.
    counted = layout.reach is not None and not (layout.bar and not layout.column(names.LOSS))
    result = (
        layout.only_pairs and not evaluating and (name in _RATES or is_evaluation(name) or name == names.LOSS)
    )
    if not (in_record or (not early and ((counted and (layout.only_pairs or layout.in_table)) or result))):
        return None
    if layout.bar and name == names.STEP_S:
        return None
    return demoted(column).meaning if name == names.LOSS else meaning
