"""Finds one line that takes much of every step and is no part of training, which no alert would show."""

from dmon.model.run_at import RunAt
from dmon.profile import wording
from dmon.profile.build import unsplit_reason
from dmon.profile.costs import RankCost, line_costs, main_phase
from dmon.profile.values import PAUSES

# The latest records of one rank, so that it costs the same for any job: about five minutes.
RECORDS = 30
MIN_SHARE, MIN_SAMPLES = 0.3, 40
# One evaluation or save among few steps says nothing of how often they come.
MIN_RECORDS_WITH_IT = 3
_OUTSIDE_TRAINING = ("other", *PAUSES)


def hotspot(at: RunAt) -> str | None:
    proc = next(iter(at.procs.values()), None)
    if proc is None or at.step is None:
        return None
    count = proc.profile.count_until(at.step)
    cost = RankCost(proc, proc.profile.records[max(count - RECORDS, 0) : count])
    if sum(record.samples for record in cost.records) < MIN_SAMPLES or unsplit_reason(cost):
        return None
    if sum(cost.phases.get(phase, 0.0) for phase in _OUTSIDE_TRAINING) < MIN_SHARE * cost.step_s:
        return None
    lines, step_s = line_costs([cost])
    outside = {
        place: {phase: s for phase, s in each.exposed.items() if phase in _OUTSIDE_TRAINING}
        for place, each in lines.items()
    }
    place = max(outside, key=lambda each: sum(outside[each].values()), default=None)
    if place is None or (share := sum(outside[place].values()) / step_s) < MIN_SHARE:
        return None
    phase = main_phase(outside[place]) or "other"
    if sum(phase in record.host_s for record in cost.records) < MIN_RECORDS_WITH_IT:
        return None
    where = wording.activity(phase, lines[place].shown(place, share))
    remark = ", outside the model and the optimizer" if phase == "other" else ""
    return f"{share:.0%} of the time is spent {where}{remark}."
