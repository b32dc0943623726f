"""Finds one line that takes much of every step and is no part of training, which no alert would show."""

from dmon.model.run_at import RunAt
from dmon.profile import wording
from dmon.profile.build import unsplit_reason
from dmon.profile.costs import RankCost, line_costs

# The latest records of one rank, so that it costs the same for any job: about five minutes.
RECORDS = 30
MIN_SHARE, MIN_SAMPLES = 0.3, 100
# One evaluation or save among few steps says nothing of how often they come.
MIN_RECORDS_WITH_IT = 3
_OUTSIDE_TRAINING = ("other", "eval", "checkpoint", "compile")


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
    shown = (each.shown(place, each.exposed / step_s) for place, each in lines.items() if each.seconds)
    line = max((e for e in shown if e.phase in _OUTSIDE_TRAINING), key=lambda e: e.share, default=None)
    if not line or line.share < MIN_SHARE:
        return None
    if sum(line.phase in record.host_s for record in cost.records) < MIN_RECORDS_WITH_IT:
        return None
    outside = ", outside the model and the optimizer" if line.phase == "other" else ""
    return f"{line.share:.0%} of the time is spent {wording.activity(line.phase, line)}{outside}."
