"""Write a report on a run or a sweep: the verdict, its evidence, curves, ranks, events and settings."""

import argparse
import sys

from dmon.actions.report import plots_of
from dmon.actions.status import read_status
from tui.commands._arguments import add_query, query_of
from tui.report.content import ReportedRun, report
from tui.report.html import html
from tui.report.markdown import markdown

EXAMPLES = """
  dmon report slurm-48211.out                    Markdown, for an issue or a chat
  dmon report sweep/ --format html > sweep.html  one file, which needs no network
"""
FORMATS = {"md": markdown, "html": html}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser)
    parser.add_argument("--format", choices=FORMATS, default="md", help="Markdown (the default) or HTML")


def run(options: argparse.Namespace) -> None:
    notices: list[str] = []
    found = read_status(query_of(options), None, False, notices)
    runs = [ReportedRun.of(snapshot, *plots_of(run, snapshot)) for run, snapshot, _ in found]
    runs.sort(key=lambda each: each.result.run.name)
    # The report is read elsewhere, so this machine's locale has no say in its encoding.
    sys.stdout.buffer.write(FORMATS[options.format](report(runs, notices)).encode())
