"""The lines around every view: the job's header, its headline, the timeline and the keys."""

import time
from collections.abc import Sequence

from dmon import words
from dmon.live import Playback, SlurmJob, Update
from dmon.snapshot import Snapshot
from tui import figures, headline
from tui.draw.lines import (
    CURSOR,
    FAINT,
    KEY,
    SIGNS,
    STATE_STYLES,
    TONES,
    Line,
    progress_bar,
    spread,
    width_of,
    wrapped,
)
from tui.lens import MARK_SIGNS
from tui.status_text import reading_remarks
from tui.text import plain

# The headline may take this share of the screen's rows.
HEADLINE_SHARE = 1 / 7
BAR_WIDTHS = (6, 30)
# The timeline's bar starts and ends this far from the screen's edges.
TIMELINE_LEFT, TIMELINE_RIGHT = 11, 19


def header(update: Update, width: int, screen_height: int) -> list[Line]:
    if (run := update.run) is None:
        return [[(" dmon", "bold")]]
    tone, text = headline.headline(run)
    if update.loading is not None:
        tone, text = (
            "calm",
            f"Reading the history: {update.loading:.0%}. Until then, this is only the log's end.",
        )
    lines = wrapped(text, width - 4, TONES[tone], max(int(screen_height * HEADLINE_SHARE), 2))
    if run.diagnosis:
        lines = _toned_until(lines, len("".join(plain(run.diagnosis.message).split())))
    said: list[Line] = [
        [(f" {' ' if at else SIGNS[tone]} ", TONES[tone]), *line] for at, line in enumerate(lines)
    ]
    remarks = [update.message] if update.message and update.loading is None else []
    remarks += [*_past_limit(run, update.job), *reading_remarks(run)]
    if remarks and screen_height >= 16:
        said += [[(" · ", "yellow"), *line] for line in wrapped(" ".join(remarks), width - 4, "yellow", 1)]
    return [_job_line(run, update, width), *said]


def _toned_until(lines: list[Line], letters: int) -> list[Line]:
    """What happened keeps its tone. The advice that follows so many letters is plain."""
    toned = []
    for ((text, style),) in lines:
        places = [at for at, char in enumerate(text) if not char.isspace()]
        cut = len(text) if letters >= len(places) else places[max(letters, 0)]
        toned.append([(text[:cut], style), (text[cut:], "")])
        letters -= len(places)
    return toned


def _job_line(run: Snapshot, update: Update, width: int) -> Line:
    state = "loading" if update.loading is not None else run.state
    badge = (f" {state.upper()} ", f"{STATE_STYLES.get(state, '')} bold {CURSOR}")
    steps: Line = [(f"  {headline.progress(run)} ", "bold")] if run.step is not None else []
    eta: Line = [] if run.eta_s is None else [(f"ETA {words.duration(run.eta_s)} ", "")]
    name = run.name[: max(width - width_of([badge, *steps, *eta]) - 3, 8)]
    left: Line = [(f" {name}{'…' * (name != run.name)} ", "bold"), badge]
    has_bar = bool(run.total_steps and steps)
    room = width - width_of([*left, *steps, *eta])
    facts = (
        update.job and _slurm_fact(update.job),
        run.started and f"started {figures.time_of_day(run.started)}",
        not update.job and run.job_id and f"job {run.job_id}",
        headline.size_of_job(run),
        run.attempts > 1 and f"attempt {run.attempts}",
    )
    for fact in (fact for fact in facts if isinstance(fact, str)):
        if len(fact) + 2 <= room - has_bar * (BAR_WIDTHS[0] + 1):
            left.append((f"  {fact}", FAINT))
            room -= len(fact) + 2
    if has_bar and room > BAR_WIDTHS[0]:
        bar = progress_bar((run.step or 0) / (run.total_steps or 1), min(room - 1, BAR_WIDTHS[1]), "cyan")
        steps += [*bar, (" ", "")]
    return spread(left, steps + eta, width)


def _slurm_fact(job: SlurmJob) -> str:
    left = "" if job.deadline is None else f", {words.duration(max(job.deadline - time.time(), 0))} left"
    return f"job {job.id} {job.state.lower()}{left}"


def _past_limit(run: Snapshot, job: SlurmJob | None) -> list[str]:
    if job is None or job.deadline is None or run.eta_s is None or time.time() + run.eta_s <= job.deadline:
        return []
    over = words.duration(time.time() + run.eta_s - job.deadline)
    return [f"The ETA is {over} past the job's time limit: make sure that it saves a checkpoint."]


def timeline(update: Update, playback: Playback, width: int) -> Line:
    if (run := update.run) is None:
        return []
    span, size = run.span, max(width - TIMELINE_LEFT - TIMELINE_RIGHT, 1)

    def cell(position: float) -> int:
        return round(min(max((position - span.start) / ((span.end - span.start) or 1), 0), 1) * (size - 1))

    head = cell(playback.position)
    cells = [("━", "cyan")] * head + [("─", FAINT)] * (size - head)
    for kind, sign in MARK_SIGNS.items():
        for mark in (mark for mark in update.all_events if mark.kind == kind):
            cells[cell(mark.position)] = sign
    cells[head] = ("●", "bold cyan")
    done, whole = playback.position - span.start, span.end - span.start
    where = (
        f"{figures.clock(done)} / {figures.clock(whole)}"
        if span.timed
        else f"{done + 1:,.0f} / {whole + 1:,.0f}"
    )
    pace = f" {'▶' if playback.playing else '‖'} {figures.short(playback.speed)}×"
    return [(pace.ljust(TIMELINE_LEFT), "bold"), *cells, (where.rjust(TIMELINE_RIGHT - 1), "")]


def share_at(x: int, width: int) -> float:
    """How far along the timeline a click is."""
    return (x - TIMELINE_LEFT) / max(width - TIMELINE_LEFT - TIMELINE_RIGHT - 1, 1)


def footer(
    tabs: Sequence[str], shown: str, hints: Sequence[tuple[str, str]], width: int
) -> tuple[Line, list[int]]:
    """The line, and the column at which each tab ends."""
    ending: Line = [(" ?", KEY), (" help", ""), ("  q", KEY), (" quit ", "")]
    roomy = sum(len(tab) + 4 for tab in tabs) + width_of(ending) <= width
    line: Line = []
    ends = []
    for number, tab in enumerate(tabs, 1):
        label = f" {tab} " if roomy or tab == shown else ""
        line += (
            [(f" {number}{label}", f"bold {CURSOR}")] if tab == shown else [(f" {number}", KEY), (label, "")]
        )
        ends.append(width_of(line))
    for key, what in hints:
        if width_of([*line, *ending]) + len(key) + len(what) + 4 <= width:
            line += [(f"  {key}", KEY), (f" {what}", FAINT)]
    return spread(line, ending, width), ends
