"""Decides the state of a run. docs/diagnosis.md lists the states."""

import math
from dataclasses import replace

import numpy as np

from dmon import words
from dmon.health import endings, stops
from dmon.health.divergence import divergence
from dmon.health.hang.detect import HANG_FLOOR_S, HANG_STEPS, judge_alive
from dmon.health.hang.status import last_record_time
from dmon.health.results import ENDED, Alert, Verdict
from dmon.model.run_at import RunAt

# With no times in it, a log shows nothing of its pace, and Python holds printed lines back for minutes.
UNTIMED_SILENCE_S = 300.0
# The pauses among this many readings show how long a plain log may go quiet.
PAUSES_SEEN = 500


def judge(at: RunAt, alerts: list[Alert], hang_after: float | None) -> Verdict:
    verdict = _judge_harness(at, hang_after) if at.procs or at.exits else _judge_text(at, hang_after)
    if verdict.diagnosis is None and (
        diverged := divergence(at, alerts, verdict.state in (*ENDED, "silent"))
    ):
        state = "failed" if verdict.state == "finished" else verdict.state
        return replace(verdict, state=state, diagnosis=diverged)
    if verdict.diagnosis and verdict.diagnosis.cause in endings.STOPPED_BY:
        return replace(verdict, diagnosis=stops.with_failed_save(verdict.diagnosis, at, alerts))
    return verdict


def _judge_harness(at: RunAt, hang_after: float | None) -> Verdict:
    if _is_relaunched(at):
        return Verdict("starting", remark="A new launcher has begun, and its ranks are starting.")
    if dead := endings.judge_harness(at, hang_after):
        return dead
    if not at.alive:
        return Verdict("finished")
    verdict = judge_alive(at, hang_after)
    ended = at.procs.keys() - {proc.rank for proc in at.alive}
    return replace(verdict, rank_states={**dict.fromkeys(ended, "finished"), **verdict.rank_states})


def _is_relaunched(at: RunAt) -> bool:
    """The same run was started again, and its ranks have not yet written."""
    if not any(parsed.launches[1:] for parsed in at.run.parsed_logs) and at.alive:
        return False
    last_write = max((last_record_time(at, proc) for proc in at.procs.values()), default=math.inf)
    return at.quiet_s < endings.RESTART_S and any(
        last_write < launch.time + at.run.clock_offset(parsed) <= at.moment.time
        and all(record.line < launch.line for record in parsed.exits if record.attempt == at.attempt.number)
        for parsed in at.run.parsed_logs
        for launch in parsed.launches[-1:]
    )


def _judge_text(at: RunAt, hang_after: float | None) -> Verdict:
    finished = at.is_latest and (at.run.facts.outcome == "finished" or _reached_total(at))
    if dead := endings.judge_text(at, finished):
        return dead
    if finished:
        return Verdict("finished")
    if at.is_latest and at.run.facts.outcome == "stopped":
        return Verdict("stopped")
    if at.quiet_s > (_silence_limit_s(at) if hang_after is None else hang_after):
        remark = f"No output for {words.duration(at.quiet_s)}. The log gives no reason."
        return Verdict("silent", remark=remark)
    return Verdict("running" if len(at.attempt_curve()) else "starting")


def _reached_total(at: RunAt) -> bool:
    progress, total = at.progress, at.total_steps
    facts = at.run.facts
    if not total or not len(progress) or facts.total_is_doubtful or facts.step_unit == "reading":
        return False
    counts_from_zero = progress.step[0] == 0 and at.quiet_s > HANG_FLOOR_S
    return bool(progress.step[-1] >= total - counts_from_zero)


def _silence_limit_s(at: RunAt) -> float:
    progress = at.attempt_curve()[-PAUSES_SEEN:]
    if len(progress) > 2 and progress.timed:
        pauses, floor = np.diff(progress.time), HANG_FLOOR_S
    else:
        pauses, floor = np.diff([time for time, _ in at.run.arrivals]), UNTIMED_SILENCE_S
    if not len(pauses := pauses[np.isfinite(pauses)]):
        return floor
    return max(floor, HANG_STEPS * float(np.median(pauses)), 2 * float(pauses.max()))
