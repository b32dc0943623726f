"""Read the logs once, print the state of each run, and exit."""

import argparse
import json
import textwrap
from collections.abc import Iterator
from typing import Any

from dmon import catalog, words
from dmon.actions import status
from dmon.catalog import Query
from dmon.leaderboard import Result, rank
from dmon.output import last_line
from dmon.snapshot import Snapshot, Summary
from tui.commands._arguments import add_json, add_query, query_of, whole_number
from tui.text import leaderboard, memory, numbers, summary, tables
from tui.text.columns import Column, table_text
from tui.text.escapes import plain, warn
from tui.text.settings import assignments
from tui.text.tracebacks import evidence_lines

EXAMPLES = """
  dmon status logs/                  a line for each run, or one run in full
  dmon status slurm-48211.out --json
  dmon status logs/ --run gpt --at 1200
"""
MAX_RANK_ROWS, MAX_ALERTS, MAX_NOTES = 16, 10, 10
MAX_EVIDENCE, MAX_EVIDENCE_LINES = 4, 24
MAX_METRICS, MAX_SETTINGS, CONFIG_COLUMNS = 12, 16, 78


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser)
    add_json(parser)
    parser.add_argument("--at", metavar="STEP", type=whole_number, help="show the run as it was at this step")


def run(options: argparse.Namespace) -> None:
    print_status(query_of(options), options.at, options.json)


def print_status(query: Query, at: int | None = None, as_json: bool = False, replayed: bool = False) -> None:
    if query.job and at is None and catalog.names_array(query, catalog.find(query).runs):
        _print_array(query, as_json)
        return
    job = query.slurm_job
    if job and (job.state != "COMPLETED" or job.failed_step) and not catalog.has_run(query):
        text = job.summary + (
            "" if job.queued else f" It has printed no training lines{' yet' * job.active}."
        )
        text += f" Last line: {line}" if not job.active and (line := last_line(query.outputs)) else ""
        print(json.dumps(status.document([status.queued_report(job)])) if as_json else plain(text))
        return
    notices: list[str] = []
    has_joined = False
    # Only what is printed is kept of each run, so a sweep takes the memory of its largest run.
    found: list[tuple[float, Any, Result]] = []
    for run, snapshot, moment in status.read_status(query, at, replayed, notices):
        has_joined |= bool(snapshot.parts)
        if as_json:
            report: Any = status.run_report(run, snapshot, moment)
        else:  # Several runs get a row each, so only the first one's metrics can be needed.
            metrics = {} if found else status.metric_summaries(run, moment, only_own=True)
            report = status_lines(snapshot, metrics)
        found.append((run.last_write, report, Result.of(snapshot)))
    _, reports, rows = zip(*sorted(found, key=lambda each: -each[0]), strict=True)
    if as_json:
        print_json(list(reports))
    elif len(reports) == 1:
        print("\n".join(reports[0]))
    else:
        board = rank(rows)
        print("\n".join(table_text(leaderboard.status_columns(board), board.given)))
        print(f"\n{len(rows):,} runs, the most recently active first. --run NAME shows one in full.")
        if has_joined:
            print("A name with + is of several jobs or logs that were joined. Its full report says why.")
    for notice in notices:
        warn(notice)


def _print_array(query: Query, as_json: bool) -> None:
    """Also the tasks that have no run, since one may have died before it printed anything."""
    # Not at the top, where they would delay every run's first frame.
    from dmon.jobs import ArraySource
    from tui.commands._job_rows import print_rows, read_rows

    catalog.require_paths(query)
    source = ArraySource(query)
    rows = read_rows(source, as_json)
    if as_json:
        rows.sort(key=lambda row: -(row.active_at or 0))
        reports = (row.report or (row.job and status.queued_report(row.job)) for row in rows)
        print_json([report for report in reports if report])
    else:
        print_rows(rows, source.title, all_tasks=True)
    for notice in source.notices:
        warn(notice)


def print_json(runs: list[dict[str, Any]]) -> None:
    print(json.dumps(status.document(runs), allow_nan=False))


def status_lines(run: Snapshot, metrics: dict[str, Summary] | None = None) -> list[str]:
    """One run in full."""
    return [plain(line) for section in _sections(run, metrics or {}) if section for line in ("", *section)][
        1:
    ]


def _sections(run: Snapshot, metrics: dict[str, Summary]) -> Iterator[list[str]]:
    yield ["  ".join(summary.facts(run)), summary.verdict_of(run)[1]]
    yield [run.remark] if run.failed_without_cause and run.remark else []
    if readings := "  ".join(summary.readings(run)):
        yield [readings]
    if len(run.ranks) > 1 or run.ranks[0].vram_bytes or run.ranks[0].ram_bytes:
        more = _more(len(run.ranks) - MAX_RANK_ROWS, "rank")
        ranks = tables.notable_rows(run, run.ranks, MAX_RANK_ROWS)
        yield table_text(tables.rank_columns(run, ranks), ranks) + more
    gpus = tables.gpu_rows(run)
    yield table_text(tables.rank_columns(run, gpus), gpus)
    yield memory.report_lines(run)
    yield list(_alerts(run))
    for evidence in run.diagnosis.evidence[:MAX_EVIDENCE] if run.diagnosis else ():
        yield evidence_lines(evidence, MAX_EVIDENCE_LINES)
    if saved := run.checkpoint:
        yield [f"Last sound checkpoint: step {saved.step:,}, {saved.path}"]
    yield list(_notes(run))
    yield _metrics(metrics)
    yield _config(run)
    yield summary.notices(run)


def _metrics(metrics: dict[str, Summary]) -> list[str]:
    columns: list[Column[str]] = [
        Column("metric", plain, str, numeric=False),
        Column("last", lambda name: metrics[name].last, numbers.number),
        Column("min", lambda name: metrics[name].min, numbers.number),
        Column("max", lambda name: metrics[name].max, numbers.number),
    ]
    return table_text(columns, list(metrics)[:MAX_METRICS]) + _more(len(metrics) - MAX_METRICS, "metric")


def _config(run: Snapshot) -> list[str]:
    """The script's own arguments come first, since they are logged first."""
    if not (settings := assignments(run.config or {})):
        return []
    lines = textwrap.wrap("  ".join(settings[:MAX_SETTINGS]), CONFIG_COLUMNS, break_on_hyphens=False)
    return ["Config:", *(f"  {line}" for line in lines + _more(len(settings) - MAX_SETTINGS, "setting"))]


def _more(hidden: int, noun: str) -> list[str]:
    return [f"and {words.counted(hidden, f'more {noun}')}; --json has them all"] if hidden > 0 else []


def _alerts(run: Snapshot) -> Iterator[str]:
    if count := len(run.alerts):
        yield "Alerts:" if count <= MAX_ALERTS else f"The last {MAX_ALERTS} of {count:,} alerts:"
    for alert in run.alerts[-MAX_ALERTS:]:
        yield f"  {alert.kind}: {alert.history}"


def _notes(run: Snapshot) -> Iterator[str]:
    if count := len(notes := run.notes):
        yield "Notes:" if count <= MAX_NOTES else f"The first {MAX_NOTES} of {count:,} notes:"
        yield from (f"  step {note.step:,}: {note.text}" for note in notes[:MAX_NOTES])
