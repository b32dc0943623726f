"""What a report says of one run, and of a sweep."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dmon import words
from dmon.actions.report import Plot
from dmon.leaderboard import Leaderboard, Result, rank
from dmon.masking import masked, masked_command, masked_settings
from dmon.snapshot import RunEvent, Snapshot, names
from tui.report.blocks import Block, Chart, Charts, Code, Heading, Paragraph, Table
from tui.text import leaderboard, memory, numbers, summary, tables
from tui.text.columns import Column
from tui.text.settings import setting
from tui.text.tracebacks import evidence_lines

MAX_EVIDENCE, MAX_EVIDENCE_LINES, MAX_LINE_CHARS = 3, 30, 800
MAX_RANKS, MAX_EVENTS, MAX_SETTINGS, MAX_SETTING_CHARS = 32, 30, 200, 100
# Of a sweep, so many runs are charted, and so many get a section.
MAX_RUNS = 20
SETTINGS_COLUMNS = 100
_MARKED_EVENTS = ("restart", "alert", "failure")


@dataclass(frozen=True)
class ReportedRun:
    """All that a report needs of a run. It holds no curves, so a large sweep takes little memory."""

    result: Result
    readings: str
    plots: dict[str, Plot]
    # How many metrics have no plot.
    left_out: int

    @staticmethod
    def of(run: Snapshot, plots: dict[str, Plot], left_out: int) -> "ReportedRun":
        # Now, since the leaderboard parts a setting's value from its name.
        run = replace(run, config=masked_settings(run.config or {}), argv=masked_command(run.argv or ()))
        return ReportedRun(Result.of(run), ", ".join(summary.readings(run)), plots, left_out)


def report(runs: list[ReportedRun], notices: list[str]) -> list[Block]:
    title, *blocks = _one_run(runs[0]) if len(runs) == 1 else _sweep(runs)
    written = Paragraph(f"Written by dmon on {time.strftime('%Y-%m-%d at %H:%M %Z')}.")
    return [title, *(Paragraph(each, "warning") for each in notices), *blocks, written]


def _one_run(reported: ReportedRun) -> Iterator[Block]:
    run, plots = reported.result.run, dict(reported.plots)
    yield Heading(run.name, 1)
    yield from _verdict(run, reported.readings)
    if plots:
        charts = []
        for title, plot in list(plots.items()):
            if title == names.LOSS and names.EVAL_LOSS in plots:
                charts.append(Chart(title, {title: plot, names.EVAL_LOSS: plots[names.EVAL_LOSS]}))
            elif title != names.EVAL_LOSS or names.LOSS not in plots:
                charts.append(Chart(title, {title: plot}))
        marked = (each for each in run.events if each.kind in _MARKED_EVENTS)
        events = [(each.step, each.kind) for each in marked if each.step is not None]
        yield Heading("Curves", 2)
        yield Charts(charts, run.step_unit, events[-MAX_EVENTS:], [])
        yield from _more(reported.left_out, "metric", "dmon export")
    for title, blocks in (("Ranks", _ranks(run)), ("Events", _events(run)), ("Settings", _settings(run))):
        if section := list(blocks):
            yield from (Heading(title, 2), *section)


def _sweep(runs: list[ReportedRun]) -> Iterator[Block]:
    board = rank([each.result for each in runs])
    standings = board.standings
    states = [each.result.fault or each.run.state for each in standings]
    readings = {standing.label: run.readings for standing, run in zip(board.given, runs, strict=True)}
    yield Heading(words.counted(len(runs), "run"), 1)
    counts = words.listed([f"{states.count(state):,} {state}" for state in dict.fromkeys(states)], "and")
    best = f" First by {board.ranked_by}: {standings[0].label}." if standings[0].place else ""
    yield Paragraph(f"{counts}.{best}", "information")
    columns = [leaderboard.PLACE, leaderboard.LABEL, leaderboard.STATE, leaderboard.STEP]
    columns += [*leaderboard.score_columns(board), *leaderboard.setting_columns(board)]
    yield Table.of([*columns, leaderboard.RATE, leaderboard.CAUSE], standings)
    yield from map(Paragraph, board.notes)
    yield from _overlay(board, runs)
    in_trouble_first = sorted(
        standings, key=lambda each: summary.verdict_of(each.run)[0] in ("success", "information")
    )
    for standing in in_trouble_first[:MAX_RUNS]:
        run = standing.run
        yield Heading(standing.label, 2)
        yield from _verdict(run, readings[standing.label], is_named=standing.label == run.name)
        yield from _ranks(run) if len(run.ranks) > 1 and run.state != "finished" else ()
        yield from _events(run) if any(each.kind not in ("start", "end") for each in run.events) else ()
    yield from _more(len(runs) - MAX_RUNS, "run", "dmon report --run NAME")
    configs = [each.result.settings for each in runs if each.result.settings]
    if len(configs) > 1:
        shared = {
            name: value for name, value in configs[0].items() if all(c.get(name, c) == value for c in configs)
        }
        yield from (Heading("Settings that are the same", 2), *_assignments(shared)) if shared else ()


def _overlay(board: Leaderboard, runs: list[ReportedRun]) -> Iterator[Block]:
    plots = {standing.label: run.plots for standing, run in zip(board.given, runs, strict=True)}
    charted = board.standings[:MAX_RUNS]
    titles = dict.fromkeys(
        [board.metric.name if board.metric else "", names.LOSS, names.EVAL_LOSS, "tokens/s"]
    )
    charts = [
        Chart(title, {each.label: plots[each.label][title] for each in charted if title in plots[each.label]})
        for title in titles
    ]
    if charts := [chart for chart in charts if chart.plots]:
        units = " or ".join(dict.fromkeys(each.run.step_unit for each in charted))
        yield Heading("Curves" if len(runs) <= MAX_RUNS else f"Curves of the first {MAX_RUNS}", 2)
        yield Charts(charts, units, [], [each.label for each in charted])


def _verdict(run: Snapshot, readings: str, is_named: bool = True) -> Iterator[Block]:
    """`is_named` says that the heading above has the run's name already."""
    severity, text = summary.verdict_of(run)
    yield Paragraph(", ".join(summary.facts(run)[is_named:]))
    yield Paragraph(text, severity)
    if readings:
        yield Paragraph(readings)
    for evidence in run.diagnosis.evidence[:MAX_EVIDENCE] if run.diagnosis else ():
        # Masked before it is cut, so that no part of a key is left.
        lines = evidence_lines(replace(evidence, text=masked(evidence.text)), MAX_EVIDENCE_LINES)
        yield Code([words.cut(line, MAX_LINE_CHARS) for line in lines])
    if run.diagnosis and run.diagnosis.memory:
        yield Code(memory.report_lines(run))
    if saved := run.checkpoint:
        yield Paragraph(f"Last sound checkpoint: step {saved.step:,}, {saved.path}")
    yield from map(Paragraph, summary.notices(run))


def _ranks(run: Snapshot) -> Iterator[Block]:
    rows = [*run.ranks, *tables.gpu_rows(run)]
    if notable := tables.notable_rows(run, rows, MAX_RANKS):
        yield Table.of(tables.rank_columns(run, notable), notable)
    yield from _more(len(rows) - MAX_RANKS, "rank", "dmon status --json")


def _events(run: Snapshot) -> Iterator[Block]:
    """Of too many, the checkpoints go first, and then the oldest."""
    places = sorted(range(len(run.events)), key=lambda at: (run.events[at].kind != "checkpoint", at))
    columns: list[Column[RunEvent]] = [
        Column(
            "after",
            lambda each: max(each.position - run.span.start, 0) if run.span.timed else None,
            numbers.clock,
        ),
        Column(run.step_unit, lambda each: each.step, numbers.whole),
        Column("event", lambda each: each.kind, str, numeric=False),
        Column("what happened", lambda each: each.text, str, numeric=False),
    ]
    if places:
        yield Table.of(columns, [run.events[at] for at in sorted(places[-MAX_EVENTS:])])
    yield from _more(len(places) - MAX_EVENTS, "event", "The screen's events view")


def _settings(run: Snapshot) -> Iterator[Block]:
    if run.argv:
        yield Code([words.cut(masked(" ".join(run.argv)), MAX_LINE_CHARS * 2)])
    yield from _assignments(run.config or {})


def _assignments(config: Mapping[str, Any]) -> Iterator[Block]:
    lines: list[str] = []
    for name, value in list(config.items())[:MAX_SETTINGS]:
        text = words.cut(masked(f"{name}={setting(value)}"), MAX_SETTING_CHARS)
        if lines and len(lines[-1]) + len(text) + 2 <= SETTINGS_COLUMNS:
            lines[-1] += f"  {text}"
        else:
            lines.append(text)
    if lines:
        yield Code(lines)
    yield from _more(len(config) - MAX_SETTINGS, "setting", "dmon status --json")


def _more(hidden: int, noun: str, where: str) -> Iterator[Block]:
    if hidden > 0:
        yield Paragraph(f"{where} has {words.counted(hidden, f'more {noun}')}.")
