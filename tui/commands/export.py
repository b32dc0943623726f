"""Write every reading to standard output, with the columns run, attempt, rank, step, time, metric, value."""

import argparse
import csv
import json
import math
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from dmon import catalog
from dmon.actions.export import ExportRow, readings
from dmon.actions.wide import WideTable, wide_table
from dmon.catalog import Progress
from tui.commands._arguments import add_query, query_of
from tui.text.escapes import plain, warn

EXAMPLES = """
  dmon export logs/gpt-48211 > gpt.csv
  dmon export sweep/ --wide > sweep.csv      a row for each run and step, a column for each metric
  dmon export slurm-48211.out --format jsonl | jq 'select(.metric == "loss").value'
"""
COLUMNS = ("run", *ExportRow._fields)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser)
    parser.add_argument("--format", choices=("csv", "jsonl"), default="csv")
    wide = "one row for each run and step, with a column for each metric's mean over the ranks"
    parser.add_argument("--wide", action="store_true", help=wide)


def run(options: argparse.Namespace) -> None:
    notices: list[str] = []
    # Every metric is written, whichever is the headline.
    query = replace(query_of(options), metric=None)
    runs = (opened.run for opened in catalog.read_runs(query, notices))
    if options.wide:
        _write_wide([wide_table(run) for run in runs], options.format)
    else:
        _write_long(((run.files.name, readings(run)) for run in runs), options.format, query.progress)
    for notice in notices:
        warn(notice)


def _write_long(runs: Iterable[tuple[str, Iterable[ExportRow]]], format: str, progress: Progress) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, (name, rows) in enumerate(runs):
        progress.hide()
        if format == "jsonl":
            _write_json(COLUMNS, ((name, *row[:-1], _value(row.value)) for row in rows))
            continue
        if number == 0:
            writer.writerow(COLUMNS)
        writer.writerows((_cell(name), *row[:-2], _cell(row.metric), _value(row.value)) for row in rows)


def _write_wide(tables: list[WideTable], format: str) -> None:
    names = list(dict.fromkeys(name for table in tables for name in table.columns))
    header, as_text = ("run", "step", *names), _cell if format == "csv" else str
    rows = (
        (as_text(table.run), step, *(None if value is None else _value(value) for value in values))
        for table in tables
        for step, values in table.rows(names)
    )
    if format == "jsonl":
        _write_json(header, rows)
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_cell, header))
        writer.writerows(rows)


def _write_json(header: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> None:
    sys.stdout.writelines(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)


def _value(value: float) -> float | str:
    if not math.isfinite(value):
        return str(value)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


@cache
def _cell(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe goes first."""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
