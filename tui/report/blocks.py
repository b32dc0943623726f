"""The parts of a report. Their text is as the log had it, and each format makes it safe."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dmon.actions.report import Plot
from dmon.masking import masked
from tui.text.columns import Column, Row, with_values
from tui.text.escapes import plain
from tui.text.summary import Severity


@dataclass(frozen=True)
class Heading:
    """Level 1 is the report's title."""

    text: str
    level: int


@dataclass(frozen=True)
class Paragraph:
    """A verdict has a severity."""

    text: str
    severity: Severity | None = None


@dataclass(frozen=True)
class Code:
    """Lines that keep their layout, such as a traceback."""

    lines: list[str]


@dataclass(frozen=True)
class Table:
    """Rows of text under titles."""

    titles: list[str]
    is_numeric: list[bool]
    rows: list[list[str]]

    @staticmethod
    def of(columns: Sequence[Column[Row]], rows: Sequence[Row]) -> "Table":
        shown = with_values(columns, rows)
        cells = [[column.cell(row) for column in shown] for row in rows]
        return Table([column.title for column in shown], [column.numeric for column in shown], cells)


@dataclass(frozen=True)
class Chart:
    """Curves over one axis, by their labels."""

    title: str
    plots: dict[str, Plot]


@dataclass(frozen=True)
class Charts:
    """The charts of one run, or those that overlay several."""

    charts: list[Chart]
    # What the x axis counts, and the events on it, each as its step and its kind.
    step_unit: str
    events: list[tuple[int, str]]
    # The labels of overlaid runs, in the order in which they take their colours.
    legend: list[str]


Block: TypeAlias = Heading | Paragraph | Code | Table | Charts


def shown(text: str) -> str:
    """One line without control characters or secrets. All text goes through here."""
    return masked(plain(text))


def shown_lines(code: Code) -> str:
    """Masked as a whole, since a private key spans lines."""
    return masked("\n".join(map(plain, code.lines)))
