"""Print a leaderboard of runs, with the settings that differ, and their speed-up and scaling efficiency."""

import argparse
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from dmon import catalog, words
from dmon.actions import status
from dmon.actions.compare import ComparedRun, Comparison, compare
from dmon.snapshot import Summary
from tui.commands._arguments import add_json, add_query, query_of
from tui.commands.status import print_json
from tui.text import leaderboard, numbers
from tui.text.columns import Column, tables_text
from tui.text.escapes import plain, warn
from tui.text.leaderboard import RunColumn

EXAMPLES = """
  dmon compare sweep/                         the best run first
  dmon compare sweep/ --metric val_acc:max    ranked by this metric
  dmon compare one-node.out two-nodes.out     speed-up is relative to the first
  dmon compare logs/ --json                   all runs in a folder, by name
"""
MAX_METRICS = 8
# For a file or a pipe, which has no width of its own.
PRINTED_WIDTH = 120
# The Trainer logs these with each evaluation, and they would take the place of its results.
_TRAINERS_TIMING = re.compile(r"(?:runtime|_per_second|total_flos)$")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser)
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    runs, reports, metrics = [], [], []
    notices: list[str] = []
    for opened in catalog.read_in_order(query_of(options), notices):
        runs.append(opened.snapshot(time.time()))
        reports.append(status.run_report(opened.run, runs[-1]) if options.json else {})
        metrics.append({} if options.json else status.metric_summaries(opened.run, only_own=True))
    comparison = compare(runs)
    if options.json:
        pairs = zip(reports, comparison.runs, strict=True)
        print_json([report | comparison.fields_of(each) for report, each in pairs])
    else:
        print("\n".join(_lines(comparison, metrics)))
    for notice in notices:
        warn(notice)


def _lines(comparison: Comparison, metrics: list[dict[str, Summary]]) -> list[str]:
    board = comparison.board
    labels = [each.label for each in board.given]
    lasts = dict(zip(labels, metrics, strict=True))
    uses = Counter(name for own in metrics for name in own if not board.metric or name != board.metric.name)
    shared = [name for name, count in uses.items() if count > 1 and not _TRAINERS_TIMING.search(name)]

    def last_value(name: str) -> RunColumn:
        return Column(
            plain(name), lambda row: getattr(lasts[row.label].get(name), "last", None), numbers.number
        )

    groups = [
        [leaderboard.STATE, leaderboard.STEP, *leaderboard.score_columns(board)],
        leaderboard.setting_columns(board),
        *_compared_columns(comparison),
        [leaderboard.CAUSE],
        list(map(last_value, shared[:MAX_METRICS])),
        leaderboard.name_column(board),
    ]
    width = shutil.get_terminal_size((PRINTED_WIDTH, 0)).columns
    lines = tables_text([leaderboard.PLACE, leaderboard.LABEL], groups, board.standings, width)
    notes = list(_notes(comparison))
    for noun, hidden in (
        ("setting", len(board.settings) - leaderboard.MAX_SETTINGS),
        ("metric", len(shared) - MAX_METRICS),
    ):
        notes += [f"--json has {words.counted(hidden, f'more {noun}')}."] * (hidden > 0)
    return [*lines, "", *map(plain, notes)] if notes else lines


def _compared_columns(comparison: Comparison) -> list[list[RunColumn]]:
    """Those of one step, and those of speed."""
    by_label = {each.standing.label: each for each in comparison.runs}

    def column(
        title: str, value: Callable[[ComparedRun], float | None], write: Callable[[float], str]
    ) -> RunColumn:
        return Column(plain(title), lambda row: value(by_label[row.label]), write)

    common, early = (numbers.whole(step) for step in (comparison.common_step, comparison.early_step))
    at_step = [
        column(f"{comparison.board.ranked_by} by {early}", lambda each: each.early_score, numbers.number)
    ]
    if any(each.standing.run.step != comparison.common_step for each in comparison.runs):
        at_step.append(column(f"loss at {common}", lambda each: each.common_loss, numbers.number))
    speed: list[RunColumn] = [
        Column("ranks", lambda row: row.run.world_size, numbers.whole),
        replace(leaderboard.RATE, format=numbers.whole),
        Column("per device", lambda row: row.run.tokens and row.run.tokens.per_device, numbers.whole),
        column("speed-up", lambda each: each.speedup, lambda value: f"{value:.2f}×"),
        column("efficiency", lambda each: each.scaling_efficiency, numbers.percent),
    ]
    return [at_step, speed]


def _notes(comparison: Comparison) -> Iterator[str]:
    board, first = comparison.board, comparison.board.given[0]
    if len(board.given) < 2:
        return
    if board.metric and any(each.place for each in board.given):
        end = "highest" if board.metric.goal == "max" else "lowest"
        yield f"Ranked by {board.ranked_by}, the {end} first."
    yield from board.notes
    if first.run.tokens:
        yield f"Speed-up and efficiency are relative to {first.label}."
    elif any(each.run.tokens for each in board.given):
        yield f"{first.label} does not log tokens per second, so there is no speed-up."
    if comparison.common_step is None and all(each.result.loss for each in board.given):
        yield "The runs have no step with a loss in common."
