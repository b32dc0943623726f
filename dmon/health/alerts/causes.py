"""Adds to an alert on speed what the run's profile says has grown."""

import math
from dataclasses import replace
from typing import NamedTuple

from dmon import words
from dmon.health.results import Alert
from dmon.model.attempt import Attempt
from dmon.model.reading.profile_track import first_step
from dmon.profile import growth, wording
from dmon.profile.build import top_lines, unsplit_reason
from dmon.profile.costs import RankCost, costs_of

KINDS = ("straggler", "slowdown", "data_stall")
# The records that are compared, on each side of the alert's beginning: about a minute.
RECORDS = 6
# The slow steps must be this share of the steps in their records, or other steps would hide the cause.
MIN_SLOW_SHARE = 0.25
_COMPUTE = ("forward", "backward", "optimizer")


class _Cause(NamedTuple):
    """A sentence to add, and the phase that it names."""

    sentence: str = ""
    phase: str | None = None


class Causes:
    """Keeps each alert's sentence until there are more records to judge it by."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], tuple[object, _Cause]] = {}

    def added_to(self, alert: Alert, attempt: Attempt, step: int) -> Alert:
        """As it could be told at this step."""
        if alert.kind not in KINDS:
            return alert
        proc = attempt.procs.get(min(attempt.procs, default=0) if alert.rank is None else alert.rank)
        if proc is None:
            return alert
        ends = math.inf if alert.end_step is None else alert.end_step - 1
        if not (slow := proc.profile.covering(alert.step, ends, step)[:RECORDS]):
            return alert
        before = proc.profile.covering(-math.inf, alert.step - 1, alert.step - 1)[-RECORDS:]
        usual = (first_step(before[0]), before[-1].step) if before else None
        # The other ranks' records for those steps come a little later, so it is judged again until they have.
        is_final = proc.profile.count_until(step) > proc.profile.count_until(slow[-1].step) + 1
        written = is_final or [each.profile.count_until(step) for each in attempt.procs.values()]
        evidence = attempt, min(ends, slow[-1].step), written
        if self._known.get(alert.key, (None,))[0] != evidence:
            costs = costs_of(attempt.procs.values(), alert.step, min(ends, slow[-1].step), step)
            self._known[alert.key] = evidence, _cause(alert, ends, costs, usual) if costs else _Cause()
        cause = self._known[alert.key][1]
        is_compute = cause.phase is None or cause.phase in _COMPUTE
        opening = alert.message if is_compute else alert.without_guess or alert.message
        return replace(alert, message=opening + cause.sentence)


def _cause(alert: Alert, ends: float, costs: list[RankCost], usual: tuple[int, int] | None) -> _Cause:
    if alert.kind == "data_stall":
        lines = [line for line in top_lines(costs) if line.phase == "data"]
        is_most = lines and lines[0].share >= sum(line.share for line in lines) / 2
        return _Cause(f" Most of that goes to {wording.place(lines[0])}." if is_most else "")
    if alert.kind == "straggler":
        cost = next((each for each in costs if each.proc.rank == alert.rank), None)
        others = [each for each in costs if each is not cost]
    else:
        cost = growth.slowest(costs) or costs[0]
        others = costs_of([cost.proc], *usual, alert.step - 1) if usual else []
    if cost is None or not others:
        return _Cause()
    slow_share = (min(cost.span[1], ends) - max(cost.span[0], alert.step) + 1) / cost.steps
    grown = growth.growth(cost, others)
    phase = None if unsplit_reason(cost) else grown.phase
    longer_s = cost.step_s - others[0].step_s if alert.kind == "slowdown" else grown.seconds
    if slow_share < MIN_SLOW_SHARE or longer_s < growth.MIN_LAG * cost.step_s * slow_share:
        return _Cause()
    if grown.seconds < longer_s / 2:
        wait = words.seconds((longer_s - grown.seconds) / slow_share)
        return _Cause(f" Each step waits {wait} longer for other ranks.")
    if not (grown.line or phase):
        return _Cause()
    seconds = (grown.line.share if grown.line else phase[1] if phase else 0.0) / slow_share
    where = wording.activity(phase and phase[0], grown.line)
    if alert.kind == "slowdown":
        return _Cause(f" Each step spends {words.seconds(seconds)} more {where}.")
    slow_step_s = cost.step_s + grown.seconds * (1 / slow_share - 1)
    named = phase[0] if phase else grown.line.phase if grown.line else None
    return _Cause(f" It spends {seconds / slow_step_s:.0%} more of each step {where}.", named)
