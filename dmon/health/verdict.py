"""Decides the state of a run, and whom to blame."""

import math
from dataclasses import replace

import numpy as np

from dmon import words
from dmon.health import death, hang
from dmon.health.cause.advice import ADVICE
from dmon.health.findings import ENDED, Alert, Diagnosis, Evidence, Verdict
from dmon.model.cut import Cut
from dmon.reading.table import ANY_READING
from parsers import names

# With no times in it, a log shows nothing of its pace, and Python holds printed lines back for minutes.
UNTIMED_SILENCE_S = 300.0
# The pauses among this many readings show how long a plain log may go quiet.
PAUSES_SEEN = 500
# A loss scaler skips a few steps. A loss that is not finite for this many readings does not come back.
DIVERGED_READINGS = 20
# The same for a log that has ended, where no later reading can come.
DIVERGED_AT_END = 3


def judge(cut: Cut, alerts: list[Alert], hang_after: float | None) -> Verdict:
    verdict = _judge_harness(cut, hang_after) if cut.lives or cut.exits else _judge_text(cut, hang_after)
    if verdict.diagnosis is None and (
        diverged := _diverged(cut, alerts, verdict.state in (*ENDED, "silent"))
    ):
        state = "failed" if verdict.state == "finished" else verdict.state
        return Verdict(state, diverged, verdict.rank_states, verdict.remark)
    return verdict


def _judge_harness(cut: Cut, hang_after: float | None) -> Verdict:
    if _is_relaunched(cut):
        return Verdict("starting", remark="A new launcher has begun, and its ranks are starting.")
    if dead := death.judge_harness(cut):
        return dead
    if not cut.living:
        return Verdict("finished")
    verdict = hang.judge_living(cut, hang_after)
    ended = cut.lives.keys() - {life.rank for life in cut.living}
    return replace(verdict, rank_states={**dict.fromkeys(ended, "finished"), **verdict.rank_states})


def _is_relaunched(cut: Cut) -> bool:
    """The same run was started again, and its ranks have not yet written."""
    if not any(history.launches[1:] for history in cut.run.histories) and cut.living:
        return False
    heard = max((hang.last_heard(cut, life) for life in cut.lives.values()), default=math.inf)
    return cut.quiet_s < death.RESTART_S and any(
        heard < launch.time + cut.run.clock_offset(history) <= cut.moment.time
        and all(record.line < launch.line for record in history.exits if record.attempt == cut.attempt.number)
        for history in cut.run.histories
        for launch in history.launches[-1:]
    )


def _judge_text(cut: Cut, hang_after: float | None) -> Verdict:
    finished = cut.is_latest and (cut.run.facts.outcome == "finished" or _reached_total(cut))
    if dead := death.judge_text(cut, finished):
        return dead
    if finished:
        return Verdict("finished")
    if cut.quiet_s > (silence_limit_s(cut) if hang_after is None else hang_after):
        return Verdict("silent", remark=f"No output for {words.duration(cut.quiet_s)}, and nothing says why.")
    return Verdict("running" if len(cut.attempt_curve(cut.attempt, ANY_READING)) else "starting")


def _reached_total(cut: Cut) -> bool:
    progress, total = cut.curve(ANY_READING), cut.total_steps
    if not total or not len(progress):
        return False
    counts_from_zero = progress.step[0] == 0 and cut.quiet_s > hang.HANG_FLOOR_S
    return bool(progress.step[-1] >= total - counts_from_zero)


def silence_limit_s(cut: Cut) -> float:
    progress = cut.attempt_curve(cut.attempt, ANY_READING)[-PAUSES_SEEN:]
    if len(progress) > 2 and progress.timed:
        pauses, floor = np.diff(progress.time), hang.HANG_FLOOR_S
    else:
        pauses, floor = np.diff([time for time, _ in cut.run.arrivals]), UNTIMED_SILENCE_S
    if not len(pauses := pauses[np.isfinite(pauses)]):
        return floor
    return max(floor, hang.HANG_STEPS * float(np.median(pauses)), 2 * float(pauses.max()))


def _diverged(cut: Cut, alerts: list[Alert], ended: bool) -> Diagnosis | None:
    alert = next((a for a in reversed(alerts) if a.kind == "nan_loss" and a.end_step is None), None)
    if alert is None:
        return None
    loss = cut.attempt_curve(cut.attempt, names.LOSS)
    if len(loss) - len(loss.before(alert.step)) < (DIVERGED_AT_END if ended else DIVERGED_READINGS):
        return None
    ranks = list(cut.attempt.holders(names.LOSS)) if alert.rank is None else [alert.rank]
    sources = filter(None, (cut.attempt.source_of(rank, names.LOSS, alert.step) for rank in ranks[:1]))
    return Diagnosis(
        "nan_loss",
        alert.rank,
        None if alert.rank is None else cut.host_of(alert.rank),
        f"{alert.message.removesuffix('.')}, and has not recovered.",
        ADVICE["nan_loss"],
        tuple(Evidence(path, line, f"loss {value} at step {alert.step:,}") for path, line, value in sources),
    )
