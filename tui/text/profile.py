"""A profile in words and tables, for `dmon profile` and for the screen."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import pairwise

from dmon import words
from dmon.snapshot import PAUSES, PHASES, Period, Profile, SourceLine, profile_wording
from tui.text import numbers
from tui.text.columns import Column, table_text
from tui.text.escapes import plain

PRINTED_LINES, PRINTED_PERIODS, MAX_RECOMPILED = 12, 6, 3
# A smaller share would be shown as 0%.
LEAST_SHARE = 0.005
PAUSE_NAMES = dict(zip(PAUSES, ("evaluation", "saving", "compiling"), strict=True))
_WAITS = {
    "gpu": "waits for GPU",
    "overlaps_gpu": "GPU is busy",
    "ranks": "waits for ranks",
    "worker": "loader workers",
}


def _kind(line: SourceLine) -> str | None:
    return _WAITS[line.wait] if line.wait else PAUSE_NAMES.get(line.phase or "", line.phase)


LINE_COLUMNS: list[Column[SourceLine]] = [
    Column("time", lambda line: line.share, numbers.percent),
    Column("line", profile_wording.place, plain, numeric=False),
    Column("phase", _kind, plain, numeric=False),
    Column("code", lambda line: line.text, plain, numeric=False),
]


def report(profile: Profile, width: int) -> list[str]:
    paragraphs = (
        _wrapped([scope(profile), *findings(profile)], width),
        _phase_table(profile),
        _line_table(profile, width),
        _wrapped(profile.notes, width),
    )
    return [plain(line) for each in paragraphs if each for line in ("", *each)][1:]


def scope(profile: Profile) -> str:
    ranks = words.counted(profile.ranks, "rank")
    ranks = ranks if profile.phases_of_rank is None else f"rank {profile.phases_of_rank}"
    if profile.step_s is None:
        return f"Sampled {ranks} for {words.duration(profile.seconds)}."
    steps = f"Steps {profile.first_step:,}-{profile.last_step:,}"
    return f"{steps} on {ranks} took {words.seconds(profile.step_s)} each."


def findings(profile: Profile) -> Iterator[str]:
    """The sentences that say most first, since a small screen drops the last."""
    if profile.difference:
        yield profile_wording.difference(profile.difference)
    for each in profile.recompiled[:MAX_RECOMPILED]:
        when = f"{each.times} times by step {each.last_step:,}"
        yield f"{profile_wording.place(each)} was compiled {when}" + (
            f": {each.reason}" if each.reason else "."
        )
    if (idle := profile.gpu_idle) is not None:
        line = next((line for line in profile.lines if line.wait in (None, "worker")), None)
        why = (
            f", while the host was mostly in {profile_wording.place(line)}"
            if line and line.share > idle / 2 > 0.05
            else ""
        )
        yield f"The GPU stood idle for {numbers.percent(idle)} of the time{why}."
    lost = [
        f"{PAUSE_NAMES[name]} took {numbers.percent(share)} of the time ({_time(share * profile.seconds)})"
        for name, share in (profile.lost or {}).items()
        if share >= LEAST_SHARE
    ]
    if lost:
        yield f"{words.sentence(words.listed(lost, 'and'))}."
    if profile.first_compile_s >= 1:
        yield f"The first step is left out, and spent {words.duration(profile.first_compile_s)} compiling."


def lines_title(profile: Profile) -> str:
    return "top lines" + ("" if profile.lines_of_rank is None else f" of rank {profile.lines_of_rank}")


def shown_lines(profile: Profile) -> list[SourceLine]:
    return [line for line in profile.lines if line.share >= LEAST_SHARE]


def joined(periods: Sequence[Period], count: int) -> list[Period]:
    """At most this many."""
    edges = sorted({index * len(periods) // count for index in range(count + 1)})
    return [_mean(periods[begin:end]) for begin, end in pairwise(edges)]


def _mean(periods: Sequence[Period]) -> Period:
    steps = [period.last_step - period.first_step + 1 for period in periods]
    seconds = [period.step_s * count for period, count in zip(periods, steps, strict=True)]
    phases = {
        name: sum(p.phases[name] * s for p, s in zip(periods, seconds, strict=True)) / (sum(seconds) or 1)
        for name in periods[0].phases
    }
    return Period(periods[0].first_step, periods[-1].last_step, sum(seconds) / sum(steps), phases)


def _time(seconds: float) -> str:
    return words.seconds(seconds) if seconds < 10 else words.duration(seconds)


def _wrapped(sentences: Sequence[str], width: int) -> list[str]:
    return [line for each in sentences for line in textwrap.wrap(plain(each), width, break_on_hyphens=False)]


def _phase_table(profile: Profile) -> list[str]:
    if profile.phases is None:
        return []
    periods = joined(profile.periods, PRINTED_PERIODS)
    rows = [(f"{each.first_step:,}-{each.last_step:,}", each.step_s, each.phases) for each in periods]
    columns: list[Column[tuple[str, float | None, dict[str, float]]]] = [
        Column("steps", lambda row: row[0], str, numeric=False),
        Column("step", lambda row: row[1], words.seconds),
        *(Column(name, lambda row, name=name: row[2][name], numbers.percent) for name in PHASES),  # type: ignore[misc]
    ]
    return table_text(columns, [*(rows if len(rows) > 1 else ()), ("all", profile.step_s, profile.phases)])


def _line_table(profile: Profile, width: int) -> list[str]:
    if not (lines := shown_lines(profile)[:PRINTED_LINES]):
        return []
    rows = (row if len(row) <= width else row[: width - 1] + "…" for row in table_text(LINE_COLUMNS, lines))
    return [f"{words.sentence(lines_title(profile))}:", *rows]
