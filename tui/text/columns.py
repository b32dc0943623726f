"""A table's column, and how a table is printed as plain text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tui.text.numbers import UNKNOWN

Row = TypeVar("Row")


@dataclass(frozen=True, eq=False)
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
    # The share of a bar that the screen draws after the value, if there is space. None where it has no bar.
    gauge: Callable[[Row], float | None] | None = None
    # The cell's text, where that says more than the value.
    text: Callable[[Row], str] | None = None

    def cell(self, row: Row) -> str:
        if self.text:
            return self.text(row)
        value = self.value(row)
        return UNKNOWN if value is None else self.format(value)


def with_values(columns: Sequence[Column[Row]], rows: Sequence[Row]) -> list[Column[Row]]:
    return [column for column in columns if any(column.value(row) is not None for row in rows)]


def table_text(columns: Sequence[Column[Row]], rows: Sequence[Row]) -> list[str]:
    justified = []
    for column in with_values(columns, rows):
        cells = [column.title, *map(column.cell, rows)]
        width = max(map(len, cells))
        justified.append([cell.rjust(width) if column.numeric else cell.ljust(width) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*justified, strict=True)]
