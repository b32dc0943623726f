"""Print runs side by side: loss at the last common step, throughput, speed-up and scaling efficiency."""

import argparse
import time
from collections import Counter
from dataclasses import replace

from dmon import catalog
from dmon.actions import status
from dmon.actions.compare import ComparedRun, compare
from tui.commands._arguments import add_json, add_query, query_of
from tui.commands.status import print_json
from tui.text import numbers
from tui.text.columns import Column, table_text
from tui.text.escapes import plain
from tui.text.settings import differing, setting
from tui.text.summary import logged_step

EXAMPLES = """
  dmon compare one-node.out two-nodes.out     speed-up is relative to the first
  dmon compare logs/ --json                   all runs in a folder, by name
"""
MAX_COLUMNS, MAX_CELL_CHARS = 8, 28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser)
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    query = query_of(options)
    runs, reports, metrics = [], [], []
    for one in [replace(query, paths=(path,)) for path in query.paths] or [query]:
        for opened in sorted(catalog.read_runs(one), key=lambda each: each.run.files.name):
            runs.append(opened.snapshot(time.time()))
            reports.append(status.run_report(opened.run, runs[-1]) if options.json else {})
            metrics.append({} if options.json else status.metric_summaries(opened.run, only_own=True))
    step, compared = compare(runs)
    if options.json:
        for report, each in zip(reports, compared, strict=True):
            report.update(speedup=each.speedup, scaling_efficiency=each.scaling_efficiency)
            report.update(common_step=step, common_loss=each.common_loss)
        print_json(reports)
        return
    names = [each.name for each in runs]

    def label(each: ComparedRun) -> str:
        return each.run.name if names.count(each.run.name) == 1 else str(each.run.path)

    columns: list[Column[ComparedRun]] = [
        Column("run", label, plain, numeric=False),
        Column("ranks", lambda each: each.run.world_size, numbers.whole),
        Column("step", lambda each: logged_step(each.run), numbers.whole),
        Column("last loss", lambda each: each.run.loss.last, numbers.number),
        Column(f"loss at {numbers.whole(step)}", lambda each: each.common_loss, numbers.number),
        Column("tok/s", lambda each: each.run.tokens and each.run.tokens.job, numbers.whole),
        Column("per device", lambda each: each.run.tokens and each.run.tokens.per_device, numbers.whole),
        Column("speed-up", lambda each: each.speedup, lambda value: f"{value:.2f}×"),
        Column("efficiency", lambda each: each.scaling_efficiency, numbers.percent),
    ]
    print("\n".join(table_text(columns, compared)))
    if len(runs) > 1 and runs[0].tokens is None:
        print(f"\n{plain(runs[0].name)} does not log tokens per second, so there is no speed-up.")
    if step is None:
        print("\nThe runs have no step with a loss in common.")
    labels = list(map(label, compared))
    lasts = [{name: numbers.number(each.last) for name, each in own.items()} for own in metrics]
    shared = [name for name, uses in Counter(name for own in lasts for name in own).items() if uses > 1]
    _print_by_run("last value", shared, labels, lasts)
    configs = [{name: setting(value) for name, value in (each.config or {}).items()} for each in runs]
    _print_by_run("setting", differing(configs), labels, configs)


def _print_by_run(title: str, names: list[str], labels: list[str], values: list[dict[str, str]]) -> None:
    """A row for each run, and a column for each of the first names."""
    columns: list[Column[int]] = [Column(title, labels.__getitem__, plain, numeric=False)]
    for name in names[:MAX_COLUMNS]:
        columns.append(Column(plain(name), [own.get(name) for own in values].__getitem__, _shortened))
    if names:
        print("", *table_text(columns, range(len(labels))), sep="\n")
    if len(names) > MAX_COLUMNS:
        print(f"and {len(names) - MAX_COLUMNS:,} more; --json has them all")


def _shortened(text: str) -> str:
    """Paths differ at their ends."""
    return text if len(text) <= MAX_CELL_CHARS else f"...{text[3 - MAX_CELL_CHARS :]}"
