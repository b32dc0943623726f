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
    # False for text that must stay whole, such as what tells the rows apart.
    may_crop: bool = True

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


def tables_text(
    first: Sequence[Column[Row]], groups: Sequence[Sequence[Column[Row]]], rows: Sequence[Row], width: int
) -> list[str]:
    """One table, or as many as the width asks for. Each opens with `first`, and groups stay together."""

    def fits(columns: Sequence[Column[Row]]) -> bool:
        return max(map(len, table_text([*first, *columns], rows))) <= width

    tables: list[list[Column[Row]]] = [[]]
    for group in (with_values(each, rows) for each in groups):
        for part in [group] if fits(group) else [[column] for column in group]:
            if part and tables[-1] and not fits([*tables[-1], *part]):
                tables.append([])
            tables[-1] += part
    return [line for each in tables for line in ("", *table_text([*first, *each], rows))][1:]
