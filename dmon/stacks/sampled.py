"""Makes a profile from the samples of a job's ranks, and tells how a slow rank differs."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean, median

from dmon import words
from dmon.errors import InputError
from dmon.health.stacks import Frame
from dmon.profile.build import FEW_SAMPLES, MAX_LINES
from dmon.profile.growth import MIN_PART
from dmon.profile.values import Difference, Profile, SourceLine
from dmon.stacks import py_spy
from dmon.stacks.folding import findings_of
from dmon.stacks.values import Answers, RankStack, Sampled, SampledLine

# The shares of two equal ranks differ by chance, with a standard error of up to 1.8 points.
MIN_LAG = 0.1
# A look fails where the stack changes under it, so beyond this share, fast Python gets too few.
MANY_MISSED = 0.1
# One line has so much only if the job is stuck, or its step is far longer than the look.
STANDS_STILL = 0.99

_Rank = tuple[RankStack, Sampled]


def profile_of(answers: Answers, seconds: int, rank: int | None) -> Profile | None:
    """None if the nodes answered, and have no rank."""
    found = [each for node in answers.nodes for each in node.ranks]
    problems = [*findings_of(answers), *_problems(found)]
    if not (ranks := [(each, each.sampled) for each in found if each.sampled]):
        if problems:
            raise InputError(" ".join([*problems, "Under dmon run, a job logs its own profile."]))
        return None
    chosen = [each for each in ranks if rank in (None, _number(each[0], found))]
    if not chosen:
        raise InputError(" ".join([f"Rank {rank} is not among those that were sampled.", *problems]))
    difference = _difference(ranks)
    # The others wait for a slow rank, so its lines are those that make the job slow.
    if difference and rank is None:
        chosen = [each for each in ranks if each[0].rank == difference.rank]
    lines = _mean_lines([sampled for _, sampled in chosen])
    return Profile(
        source="processes",
        ranks=len(ranks),
        seconds=seconds,
        samples=sum(sampled.samples for _, sampled in chosen),
        lines=lines,
        lines_of_rank=chosen[0][0].rank if len(chosen) < len(ranks) else None,
        difference=difference,
        notes=(*problems, *_limits([sampled for _, sampled in chosen], lines, seconds)),
    )


def _number(rank: RankStack, found: list[RankStack]) -> int | None:
    return 0 if rank.rank is None and len(found) == 1 else rank.rank


def _problems(ranks: list[RankStack]) -> list[str]:
    """The findings already say where ptrace is forbidden."""
    by_problem = defaultdict(list)
    for rank in ranks:
        if rank.problem not in (None, py_spy.FORBIDDEN):
            by_problem[rank.problem].append(rank.rank)
    return [
        f"{_named(numbers)} could not be sampled: {str(problem).rstrip('.')}."
        for problem, numbers in by_problem.items()
    ]


def _named(numbers: list[int | None]) -> str:
    known = [number for number in numbers if number is not None]
    return words.ranks_phrase(known).capitalize() if len(known) == len(numbers) else "A process"


def _place(line: SourceLine) -> Frame:
    return Frame(line.file, line.line, line.function)


def _mean_lines(ranks: list[Sampled]) -> tuple[SourceLine, ...]:
    """A line has the marks of the rank that spends most on it."""
    by_place = defaultdict(list)
    for each in (each for rank in ranks for each in rank.lines):
        by_place[_place(each.line)].append(each.line)
    lines = (
        replace(max(same, key=lambda line: line.share), share=sum(line.share for line in same) / len(ranks))
        for same in by_place.values()
    )
    return tuple(sorted((line for line in lines if line.share), key=lambda line: -line.share)[:MAX_LINES])


def _difference(ranks: list[_Rank]) -> Difference | None:
    """A rank that waits for its GPU may stand at any line. So a line that may be such a wait counts as work
    only on a rank whose GPU is idler than the others', which spin in their collectives."""
    busy = [rank.gpu_util_pct / 100 for rank, _ in ranks if rank.gpu_util_pct is not None]
    idlest = min(ranks, key=lambda each: each[0].gpu_util_pct or 0) if len(busy) == len(ranks) > 1 else None
    if idlest and median(sorted(busy)[1:]) - min(busy) >= MIN_LAG:
        shares = [{_place(e.line): (e, e.may_work) for e in sampled.lines} for _, sampled in ranks]
        if (found := _slowest(ranks, shares)) and found.rank == idlest[0].rank:
            return found
    return _slowest(ranks, [{_place(e.line): (e, e.works) for e in sampled.lines} for _, sampled in ranks])


def _slowest(ranks: list[_Rank], works: list[dict[Frame, tuple[SampledLine, float]]]) -> Difference | None:
    totals = [sum(share for _, share in each.values()) for each in works]
    *others, last = sorted(range(len(ranks)), key=totals.__getitem__)
    rank = ranks[last][0]
    if not others or rank.rank is None or min(sampled.samples for _, sampled in ranks) < FEW_SAMPLES:
        return None
    if (lag := totals[last] - median(totals[at] for at in others)) < MIN_LAG:
        return None
    extras = (
        replace(each.line, share=share - median(works[at].get(place, (each, 0.0))[1] for at in others))
        for place, (each, share) in works[last].items()
    )
    line = max(extras, key=lambda each: each.share)
    named = replace(line, share=min(line.share, lag)) if line.share >= MIN_PART * lag else None
    return Difference(rank.rank, rank.host, lag, line=named)


def _limits(ranks: list[Sampled], lines: tuple[SourceLine, ...], seconds: int) -> list[str]:
    notes = [
        f"This is a sample of {words.duration(seconds)}, which can miss or overstate rarer work "
        "such as saving. Under dmon run, a job logs all of its time, split into phases."
    ]
    if any(rank.on_gpu for rank in ranks):
        notes.append("These are the host's lines. It can wait for the GPU at a line that is not marked so.")
    if (missed := fmean(rank.missed for rank in ranks)) > MANY_MISSED:
        notes.append(f"{missed:.0%} of the looks failed or came after the end, so the shares are rough.")
    if lines[0].share > STANDS_STILL:
        notes.append("It hardly left one line. Try more --seconds, or dmon stacks if it may hang.")
    return notes
