"""What one rank spends more time on than the others do, or than it did before."""

from dataclasses import replace
from statistics import median
from typing import NamedTuple

from dmon.profile.costs import RankCost, line_costs, mean_phases
from dmon.profile.values import Difference, SourceLine

# Ranks that nothing slows differ by up to 5% of a step, and one that is 10% slower must be found.
MIN_LAG = 0.07
# A phase or a line is named if it accounts for this share of the extra time.
MIN_PART = 0.4
# With fewer samples than this in the extra time, the line that has them may be chance.
MIN_SAMPLES = 8


class Growth(NamedTuple):
    """Seconds a step. So is the line's `share`."""

    seconds: float
    phase: tuple[str, float] | None
    line: SourceLine | None


def growth(cost: RankCost, usual: list[RankCost]) -> Growth:
    """Waits for other ranks are left out, since they are an effect."""
    usual_phases = mean_phases(usual)
    phases = {name: s - usual_phases.get(name, 0.0) for name, s in cost.phases.items() if name != "sync"}
    extra = cost.work_s - sum(each.work_s for each in usual) / len(usual)
    phase = max(phases.items(), key=lambda pair: pair[1], default=None)
    (lines, _), (usual_lines, _) = line_costs([cost]), line_costs(usual)
    usual_s = {place: sum(each.exposed.values()) for place, each in usual_lines.items()}
    more = {place: sum(each.exposed.values()) - usual_s.get(place, 0.0) for place, each in lines.items()}
    place = max(more, key=more.__getitem__, default=None)
    has_samples = sum(record.samples for record in cost.records) * extra / cost.step_s >= MIN_SAMPLES
    if place and has_samples and more[place] >= MIN_PART * extra:
        line = lines[place].shown(place, min(more[place], extra))
    else:
        line = None
    return Growth(extra, phase if phase and phase[1] >= MIN_PART * extra > 0 else None, line)


def slowest(costs: list[RankCost]) -> RankCost | None:
    """The rank that works longest, if it stands out from the others."""
    *others, last = sorted(costs, key=lambda cost: cost.work_s)
    lag_s = last.work_s - median(cost.work_s for cost in others) if others else 0.0
    return last if lag_s >= MIN_LAG * last.step_s else None


def difference(cost: RankCost, costs: list[RankCost]) -> Difference:
    grown = growth(cost, [each for each in costs if each is not cost])
    phase = grown.phase and (grown.phase[0], grown.phase[1] / cost.step_s)
    line = grown.line and replace(grown.line, share=grown.line.share / cost.step_s)
    return Difference(cost.proc.rank, cost.proc.host, grown.seconds / cost.step_s, phase, line)
