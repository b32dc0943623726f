"""A table's column, and how rows are sorted by one and printed as plain text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tui.text.numbers import UNKNOWN

Row = TypeVar("Row")


@dataclass(frozen=True)
class Column(Generic[Row]):
    """How to get one value from a row, and how to show it."""

    title: str
    # None is unknown, and a column that is unknown in every row is left out.
    value: Callable[[Row], Any]
    format: Callable[[Any], str]
    numeric: bool = True
    # On a narrow screen, the columns with the highest number are dropped first. Those with 0 never are.
    drop: int = 0
    style: Callable[[Any], str | None] = lambda value: None

    def cell(self, row: Row) -> str:
        value = self.value(row)
        return UNKNOWN if value is None else self.format(value)

    def sort(self, rows: Sequence[Row], reverse: bool) -> list[Row]:
        """Unknown values and NaN come last, whichever the direction."""

        def is_known(row: Row) -> bool:
            value = self.value(row)
            return value is not None and not (isinstance(value, float) and math.isnan(value))

        known = sorted(filter(is_known, rows), key=self.value, reverse=reverse)
        return known + [row for row in rows if not is_known(row)]


def with_values(columns: Sequence[Column[Row]], rows: Sequence[Row]) -> list[Column[Row]]:
    return [column for column in columns if any(column.value(row) is not None for row in rows)]


def table_text(columns: Sequence[Column[Row]], rows: Sequence[Row]) -> list[str]:
    justified = []
    for column in with_values(columns, rows):
        cells = [column.title, *map(column.cell, rows)]
        width = max(map(len, cells))
        justified.append([cell.rjust(width) if column.numeric else cell.ljust(width) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*justified, strict=True)]
