"""Makes a run's profile from its `profile` records."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dmon.model.reading.profile_track import first_step, idle_share, step_seconds
from dmon.model.reading.rank_process import RankProcess
from dmon.model.run_at import RunAt
from dmon.profile import growth
from dmon.profile.costs import RankCost, costs_of, line_costs, mean_phases, sampled
from dmon.profile.values import PAUSES, PHASES, Period, Profile, ProfileRequest, Recompiled, SourceLine

MAX_LINES, MAX_PERIODS = 50, 240
RECENT_S = 60.0
# A second compilation, for dynamic shapes or for evaluation, is normal.
REPEATED_COMPILES = 3
# With fewer samples, a line's share can be off by more than five points.
FEW_SAMPLES = 300
# A split counts if records that have one cover this share of the time.
MOSTLY_SPLIT = 0.9
_EARLIER = "Earlier attempts are left out. dmon profile --steps shows theirs."


def of_run(at: RunAt, steps: tuple[float, float] | None = None, rank: int | None = None) -> Profile | None:
    """Of the last attempt that has records for those steps, since the code may have changed between them."""
    for attempt in reversed(at.attempts):
        if len(progress := at.attempt_curve(attempt=attempt)):
            procs, until = [proc for _, proc in sorted(attempt.procs.items())], float(progress.step[-1])
            costs = costs_of(procs, *(steps or (-math.inf, math.inf)), until)
            if chosen := [cost for cost in costs if rank in (None, cost.proc.rank)]:
                profile = _profile(costs, chosen, until)
                earlier = at.attempts[: at.attempts.index(attempt)]
                is_partial = steps is None and any(
                    p.profile.records for e in earlier for p in e.procs.values()
                )
                return replace(profile, notes=(*profile.notes, _EARLIER)) if is_partial else profile
    return None


def as_requested(at: RunAt, request: ProfileRequest) -> Profile | None:
    progress = at.attempt_curve()
    if not (request.recent and len(progress)):
        return of_run(at, None, request.rank)
    first = progress.step[progress.time.searchsorted(progress.time[-1] - RECENT_S)]
    return of_run(at, (first, math.inf), request.rank)


def shares(seconds: dict[str, float]) -> dict[str, float]:
    """By the names in PHASES and PAUSES. A phase of any other name is part of `other`."""
    whole = sum(seconds.values()) or 1.0
    named = {name: seconds.get(name, 0.0) / whole for name in (*PHASES, *PAUSES)}
    return named | {"other": sum(s for name, s in seconds.items() if name not in PHASES[:-1]) / whole}


def top_lines(costs: list[RankCost]) -> tuple[SourceLine, ...]:
    lines, step_s = line_costs(costs)
    shown = (cost.shown(place, cost.seconds / step_s) for place, cost in lines.items() if cost.seconds)
    return tuple(sorted(shown, key=lambda line: -line.share)[:MAX_LINES])


def unsplit_reason(cost: RankCost) -> str | None:
    """Why this rank's steps cannot be split into phases."""
    timed = [(record, sum(step_seconds(record).values())) for record in cost.records]
    most = (1 - MOSTLY_SPLIT) * sum(seconds for _, seconds in timed)
    if sum(seconds for record, seconds in timed if record.graphs) > most:
        return "The steps run in a CUDA graph, so they cannot be split into phases."
    if "backward" not in cost.phases:
        return "The script never calls backward(), so its steps cannot be split into phases."
    if "forward" not in cost.phases:
        return "No module's call or DataLoader shows where the forward pass begins, so steps are not split."
    return None


def _profile(costs: list[RankCost], chosen: list[RankCost], until: float) -> Profile:
    slowest = growth.slowest(costs)
    # The others wait for a slow rank, so its lines are those that make the job slow.
    of_lines = [slowest] if slowest and slowest in chosen else chosen
    phases, unsplit = mean_phases(chosen), unsplit_reason(chosen[0])
    samples = sum(record.samples for cost in sampled(of_lines) for record in cost.records)
    notes = [unsplit] if unsplit else []
    if not (unsplit or "data" in phases):
        notes.append("No DataLoader is read, so the time to make a batch counts as other.")
    if samples < FEW_SAMPLES:
        rough = f"The sampled shares are rough, since there are only {samples} samples."
        notes.append(rough if samples else "The stack was not sampled, so there are no lines.")
    firsts = (cost.proc.profile.first for cost in chosen)
    return Profile(
        source="log",
        ranks=len(costs),
        seconds=max(cost.step_s * cost.steps for cost in chosen),
        samples=samples,
        lines=top_lines(of_lines),
        lines_of_rank=of_lines[0].proc.rank if len(of_lines) < len(costs) else None,
        phases_of_rank=chosen[0].proc.rank if len(chosen) < len(costs) else None,
        difference=growth.difference(slowest, costs) if slowest else None,
        phases=None if unsplit else shares(phases),
        first_step=min(cost.span[0] for cost in chosen),
        last_step=max(cost.span[1] for cost in chosen),
        step_s=sum(phases.values()),
        gpu_idle=idle_share(record for cost in sampled(chosen) for record in cost.records),
        lost={name: max(cost.phases.get(name, 0.0) / cost.step_s for cost in chosen) for name in PAUSES},
        periods=() if unsplit else _periods(sampled(chosen)),
        first_compile_s=max((first.host_s.get("compile", 0.0) for first in firsts if first), default=0.0),
        recompiled=_recompiled([cost.proc for cost in chosen], until),
        notes=tuple(notes),
    )


def _periods(costs: list[RankCost]) -> tuple[Period, ...]:
    """Of equal numbers of steps. A record's time is spread evenly over its steps."""
    first, last = min(cost.span[0] for cost in costs), max(cost.span[1] for cost in costs)
    edges = np.unique(np.linspace(first - 1, last, MAX_PERIODS + 1).round())
    names = list(mean_phases(costs))
    sums = np.zeros((len(names) + 1, len(edges) - 1))
    for cost in costs:
        ends = [first_step(cost.records[0]) - 1, *(record.step for record in cost.records)]
        rows = [[r.steps, *(step_seconds(r).get(name, 0.0) for name in names)] for r in cost.records]
        for total, column in zip(sums, np.cumsum([[0.0] * len(sums), *rows], axis=0).T, strict=True):
            total += np.diff(np.interp(edges, ends, column))
    return tuple(
        Period(int(a) + 1, int(b), sum(seconds) / steps, shares(dict(zip(names, seconds, strict=True))))
        for (a, b), (steps, *seconds) in zip(pairwise(edges), sums.T.tolist(), strict=True)
        if steps
    )


def _recompiled(procs: list[RankProcess], until: float) -> tuple[Recompiled, ...]:
    found = (
        Recompiled(each.file, each.line, each.function, each.times, step, each.reason)
        for proc in procs
        for step, each in proc.profile.recompiled
        if step <= until and each.times >= REPEATED_COMPILES
    )
    most = {(e.file, e.line, e.function): e for e in sorted(found, key=lambda each: each.times)}
    return tuple(sorted(most.values(), key=lambda each: -each.times))
