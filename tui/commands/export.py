"""Write every reading to standard output, with the columns run, attempt, rank, step, time, metric, value."""

import argparse
import csv
import json
import math
import sys
from functools import cache

from dmon import catalog
from dmon.actions.export import ExportRow, readings
from tui.commands._arguments import add_query, query_of
from tui.text.escapes import plain, warn

EXAMPLES = """
  dmon export logs/gpt-48211 > gpt.csv
  dmon export slurm-48211.out --format jsonl | jq 'select(.metric == "loss").value'
"""
COLUMNS = ("run", *ExportRow._fields)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser)
    parser.add_argument("--format", choices=("csv", "jsonl"), default="csv")


def run(options: argparse.Namespace) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    notices: list[str] = []
    for number, opened in enumerate(catalog.read_runs(query_of(options), notices)):
        name, rows = opened.run.files.name, readings(opened.run)
        if options.format == "jsonl":
            records = (dict(zip(COLUMNS, (name, *row[:-1], _value(row.value)), strict=True)) for row in rows)
            sys.stdout.writelines(json.dumps(record) + "\n" for record in records)
            continue
        if number == 0:
            writer.writerow(COLUMNS)
        writer.writerows((_cell(name), *row[:-2], _cell(row.metric), _value(row.value)) for row in rows)
    for notice in notices:
        warn(notice)


def _value(value: float) -> float | str:
    if not math.isfinite(value):
        return str(value)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


@cache
def _cell(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe goes first."""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
