"""A report as Markdown, for an issue or a chat."""

import re
from collections.abc import Iterator

import numpy as np

from dmon.actions.report import Plot
from tui.report.blocks import Block, Charts, Code, Heading, Paragraph, Table, shown, shown_lines
from tui.text import numbers
from tui.text.sparkline import sparkline
from tui.text.styles import SEVERITY_SYMBOLS

CURVE_CHARS = 32
# What could make a word markup, a link, a mention, an emoji or a reference to an issue.
_ACTIVE = re.compile(r"[\\`*_~\[\]<>&|$@#]|://|www\.|:[\w+-]+:|GH-\d", re.IGNORECASE)
_WORDS = re.compile(r"\S+")


def markdown(blocks: list[Block]) -> str:
    return "\n\n".join(part for block in blocks for part in _parts(block)) + "\n"


def _parts(block: Block) -> Iterator[str]:
    if isinstance(block, Heading):
        yield f"{'#' * block.level} {_inline(block.text)}"
    elif isinstance(block, Paragraph) and block.severity:
        yield f"> {SEVERITY_SYMBOLS[block.severity][0]} {_inline(block.text)}"
    elif isinstance(block, Paragraph):
        # At the start of a line, these would begin a list or a rule.
        yield re.sub(r"^(\d+(?=[.)])|(?=[-+=]))", r"\1\\", _inline(block.text))
    elif isinstance(block, Code):
        text = shown_lines(block)
        fence = _backticks_around(text, least=3)
        yield f"{fence}text\n{text}\n{fence}"
    elif isinstance(block, Table):
        yield _table(block)
    else:
        yield from map(_table, _curve_tables(block))


def _inline(text: str) -> str:
    """A word that could be markup becomes code. Unlike a backslash, that also stops links and mentions."""
    parts: list[str] = []
    for word in _WORDS.findall(shown(text)):
        if _ACTIVE.search(word):
            marks = _backticks_around(word, least=1)
            pad = " " * ("`" in word)
            word = f"{marks}{pad}{word}{pad}{marks}"
        parts.append(word)
    return " ".join(parts)


def _backticks_around(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _table(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(_inline(cell).replace("|", "\\|") for cell in cells) + " |"

    rule = "|" + "|".join(" ---: " if is_numeric else " --- " for is_numeric in table.is_numeric) + "|"
    return "\n".join([line(table.titles), rule, *map(line, table.rows)])


def _curve_tables(block: Charts) -> Iterator[Table]:
    """One table of a run's metrics. Of overlaid runs, one for each metric."""
    titles, is_numeric = ["curve", "first", "last", "min", "max"], [False, False, True, True, True, True]
    if not block.legend:
        rows = [_curve_row(label, plot) for chart in block.charts for label, plot in chart.plots.items()]
        yield Table(["metric", *titles], is_numeric, rows)
        return
    for chart in block.charts:
        yield Table([chart.title, *titles], is_numeric, [_curve_row(*each) for each in chart.plots.items()])


def _curve_row(label: str, plot: Plot) -> list[str]:
    figures = (plot.summary.first, plot.summary.last, plot.summary.min, plot.summary.max)
    values = np.insert(plot.mean, plot.step.searchsorted(plot.not_finite), np.nan)
    return [label, sparkline(values, CURVE_CHARS), *map(numbers.number, figures)]
