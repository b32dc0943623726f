"""Decides the state of a run. docs/diagnosis.md lists the states."""

import math
from dataclasses import replace

from dmon.health import endings, silence, startup, stops
from dmon.health.command_exit import explained_by_command
from dmon.health.divergence import divergence
from dmon.health.hang.detect import HANG_FLOOR_S, judge_alive
from dmon.health.hang.status import last_record_time
from dmon.health.nan_origin import (
    explained,
    found_by_repeating,
    nan_origin,
    stopped_on_nan,
    with_unfinished_step,
)
from dmon.health.results import ENDED, Alert, Verdict
from dmon.health.sound_checkpoint import last_sound_checkpoint
from dmon.model.run_at import RunAt


def judge(at: RunAt, alerts: list[Alert], hang_after: float | None) -> Verdict:
    if at.procs or at.exits:
        verdict = _judge_harness(at, hang_after)
    else:
        verdict = startup.judge_without_ranks(at, HANG_FLOOR_S) or _judge_text(at, hang_after)
    verdict = silence.explained_by_full_disk(at, explained_by_command(at, verdict))
    diverged = divergence(at, alerts, verdict.state in (*ENDED, "silent"))
    if (found := found_by_repeating(at, verdict.diagnosis)) and found.cause == "nan_loss":
        # A script's own error keeps its traceback as its evidence.
        origin = nan_origin(at, alerts) if stopped_on_nan(at) else None
        found = explained(found, origin, last_sound_checkpoint(at, alerts, found))
        found = with_unfinished_step(at, found)
        return replace(verdict, diagnosis=found)
    if diverged:
        diverged = explained(diverged, nan_origin(at, alerts), last_sound_checkpoint(at, alerts))
    if found is None and diverged:
        state = "failed" if verdict.state == "finished" else verdict.state
        return replace(verdict, state=state, diagnosis=diverged)
    if found and found.cause in endings.STOPPED_BY:
        found = stops.with_failed_save(stops.with_silence(found, at, hang_after), at, alerts)
        return replace(verdict, diagnosis=stops.with_divergence(found, diverged))
    return verdict


def _judge_harness(at: RunAt, hang_after: float | None) -> Verdict:
    if _is_relaunched(at):
        relaunched = Verdict("starting", remark="A new launcher has begun, and its ranks are starting.")
        return startup.judge_without_ranks(at, HANG_FLOOR_S) or relaunched
    if dead := endings.judge_harness(at, hang_after):
        return dead
    if not at.alive:
        return Verdict("finished")
    verdict = judge_alive(at, hang_after)
    if verdict.state == "starting":
        verdict = replace(verdict, remark=startup.remark(at))
    if verdict == Verdict("running"):
        verdict = silence.of_some_ranks(at) or verdict
    ended = at.procs.keys() - {proc.rank for proc in at.alive}
    return replace(verdict, rank_states={**dict.fromkeys(ended, "finished"), **verdict.rank_states})


def _is_relaunched(at: RunAt) -> bool:
    """The same run was started again, and its ranks have not yet written."""
    if not any(parsed.launches[1:] for parsed in at.run.parsed_logs) and at.alive:
        return False
    last_write = max((last_record_time(at, proc) for proc in at.procs.values()), default=math.inf)
    return at.quiet_s < endings.RESTART_S and any(
        last_write < at.run.time_of(parsed, launch.time) <= at.moment.time
        and all(record.line < launch.line for record in parsed.exits if record.attempt == at.attempt.number)
        for parsed in at.run.parsed_logs
        for launch in parsed.launches[-1:]
    )


def _judge_text(at: RunAt, hang_after: float | None) -> Verdict:
    outcome = at.run.facts.outcome if at.is_latest else None
    finished = outcome == "finished" or (at.is_latest and outcome is None and _reached_total(at))
    if dead := endings.judge_text(at, finished):
        return dead
    if finished:
        return Verdict("finished")
    if outcome:
        return Verdict(outcome, stops.as_stated(at))
    return silence.judge_unended_text(at, hang_after)


def _reached_total(at: RunAt) -> bool:
    progress, total = at.progress, at.total_steps
    facts = at.run.facts
    if not total or not len(progress) or facts.total_is_doubtful or facts.step_unit == "reading":
        return False
    counts_from_zero = progress.step[0] == 0 and at.quiet_s > HANG_FLOOR_S
    return bool(progress.step[-1] >= total - counts_from_zero)
