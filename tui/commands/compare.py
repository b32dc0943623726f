"""Runs side by side: loss at the last common step, throughput, speed-up and scaling efficiency."""

import argparse
import time
from dataclasses import replace

from dmon import catalog
from dmon.actions import status
from dmon.actions.compare import ComparedRun, compare
from tui import arguments, figures
from tui.commands.status import print_json
from tui.tables import Column, as_lines
from tui.text import plain

EXAMPLES = """
  dmon compare one-node.out two-nodes.out     against the first
  dmon compare logs/ --json                   all runs in a folder, by name
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_query(parser)
    parser.add_argument("--json", action="store_true", help="print JSON; docs/commands.md has the fields")


def run(options: argparse.Namespace) -> int:
    query = arguments.query_of(options)
    runs, reports = [], []
    for one in [replace(query, paths=(path,)) for path in query.paths] or [query]:
        for opened in sorted(catalog.read_runs(one), key=lambda each: each.run.files.name):
            runs.append(opened.snapshot(time.time()))
            reports.append(status.run_report(opened.run, runs[-1]) if options.json else {})
    step, compared = compare(runs)
    if options.json:
        print_json(
            [
                {**whole, "speedup": each.speedup, "scaling_efficiency": each.scaling_efficiency}
                | {"common_step": step, "common_loss": each.common_loss}
                for whole, each in zip(reports, compared, strict=True)
            ]
        )
        return 0
    names = [each.name for each in runs]
    columns: list[Column[ComparedRun]] = [
        Column(
            "run",
            lambda each: each.run.name if names.count(each.run.name) == 1 else str(each.run.path),
            plain,
            numeric=False,
        ),
        Column("ranks", lambda each: each.run.world_size, figures.whole),
        Column(
            "step", lambda each: None if each.run.step_unit == "reading" else each.run.step, figures.whole
        ),
        Column("last loss", lambda each: each.run.loss.last, figures.number),
        Column(f"loss at {figures.whole(step)}", lambda each: each.common_loss, figures.number),
        Column("tok/s", lambda each: each.run.tokens.job if each.run.tokens else None, figures.whole),
        Column(
            "per device", lambda each: each.run.tokens.per_device if each.run.tokens else None, figures.whole
        ),
        Column("speed-up", lambda each: each.speedup, lambda value: f"{value:.2f}×"),
        Column("efficiency", lambda each: each.scaling_efficiency, figures.percent),
    ]
    print("\n".join(as_lines(columns, compared)))
    if len(runs) > 1 and runs[0].tokens is None:
        print(plain(f"\n{runs[0].name} gives no tokens a second, so there is no speed-up."))
    if step is None:
        print("\nThe runs have no step with a loss in common.")
    return 0
