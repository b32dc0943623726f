"""Decides whether a run has failed or was stopped, and why."""

import math
from dataclasses import replace

from dmon import words
from dmon.health import stops
from dmon.health.command_exit import last_exit
from dmon.health.failure.caught_exit import error_before_clean_exit
from dmon.health.failure.causes import ADVICE
from dmon.health.failure.from_harness import evidence_from_harness, has_crashed, outside_findings
from dmon.health.failure.from_text import evidence_from_text
from dmon.health.failure.memory.remedies import with_memory_finding
from dmon.health.failure.root_cause import diagnose
from dmon.health.hang.detect import diagnose_hang, judge_alive
from dmon.health.hang.status import STALE_S, next_record_due
from dmon.health.nan_origin import stopped_on_nan
from dmon.health.results import Diagnosis, Evidence, RunState, Verdict
from dmon.model.reading.table import Derived
from dmon.model.run_at import RunAt
from dmon.model.timeline import Moment
from parsers.events import Hang, Restart

STOPPED_BY = ("interrupted", "time_limit", "preempted")
# A launcher that has restarts left begins the next attempt within this time, or is gone itself.
RESTART_S = 120.0
# A rank that has neither ended nor written for this long, while its peers died, is taken to be lost.
VANISHED_S = 6.0


def judge_text(at: RunAt, finished: bool) -> Verdict | None:
    """None for a run without the harness that is alive, or that ended well."""
    failure = evidence_from_text(at, finished) if at.is_latest else None
    if failure is None or (found := diagnose(failure, _last_step(at))) is None:
        return None
    found = with_memory_finding(found, at, failure)
    return Verdict(_state(found), found, {} if found.rank is None else {found.rank: "failed"})


def judge_harness(at: RunAt, hang_after: float | None) -> Verdict | None:
    """None for a run under the harness that is alive, or that ended well."""
    caught = [rank for rank in at.ends if error_before_clean_exit(at, rank)]
    states = _ended_ranks(at)
    # A launcher restarts only a job in which it sees a rank fail.
    may_restart = not caught or "failed" in states.values()
    states |= dict.fromkeys(caught, "failed")
    # A job that is killed whole writes nothing more, and only Slurm's message shows it.
    killed_whole = at.quiet_s > STALE_S and len(states) < len(at.procs) and bool(outside_findings(at))
    if not killed_whole and not {"failed", "stopped"} & set(states.values()):
        return None
    found = cause_of_end(at)
    if found and found.planned:
        return Verdict("stopped", found)
    if found and found.cause == "node_failure":
        states |= {proc.rank: "silent" for proc in at.alive if proc.host == found.host}
    job_id = next((proc.start.job_id for proc in at.procs.values()), None)
    if found and found.cause == "interrupted" and job_id:
        advice = f"sacct -j {job_id} says whether it was cancelled, preempted or out of time."
        found = replace(found, advice=advice)
    if found and found.cause in STOPPED_BY and (hung := _hung_when_stopped(at, hang_after)):
        return Verdict("stopped", replace(hung, message=f"{hung.message} {found.message}"), states)
    state = _state(found) if found else "failed" if "failed" in states.values() else "stopped"
    if found and found.rank is not None:
        states = {rank: "stopped" if its == "failed" else its for rank, its in states.items()}
        states[found.rank] = "failed"
    if found and state == "failed" and (found.rank in caught or not may_restart):
        found = replace(found, message=f"{found.message} The script caught the error and exited with 0.")
    if state == "failed" and may_restart and _will_restart(at):
        return Verdict("starting", None, states, f"Restarting. {found.message if found else ''}".rstrip())
    return Verdict(state, found, states)


def cause_of_end(at: RunAt) -> Diagnosis | None:
    # Where --hang-timeout ended the attempt, the hang is the cause.
    timed_out = min((time for _, _, time in at.launcher_notes(Hang)), default=math.inf)
    found = stopped_on_nan(at) or _refused(at) or _hang_at(at, timed_out) or _from_errors(at)
    cause = found.cause if found else "interrupted"
    if cause in STOPPED_BY and (planned := stops.as_planned(at, cause)):
        return planned
    if found is None or found.cause in ("peer_lost", "collective_timeout", "node_failure"):
        found = _vanished(at, found) or found
    if found and found.cause in ("collective_timeout", "collective_mismatch") and found.rank is None:
        hung = _hang_at(at, at.first_failure_time)
        if hung and hung.rank is not None:
            return replace(hung, cause=found.cause, evidence=hung.evidence + found.evidence)
    return found


def _from_errors(at: RunAt) -> Diagnosis | None:
    failure = evidence_from_harness(at)
    found = diagnose(failure, _last_step(at))
    # The others may have trained on without the rank, as after an exit with 0.
    went_on = at.progress.timed and at.progress.time[-1] > at.first_failure_time + VANISHED_S
    if found and found.rank is not None and (went_on or error_before_clean_exit(at, found.rank)):
        steps = at.recent(found.rank).get(Derived.STEP)
        found = diagnose(failure, f"step {int(steps[-1]):,}" if steps else None)
    return found and with_memory_finding(found, at, failure)


def _ended_ranks(at: RunAt) -> dict[int, str]:
    states: dict[int, str] = {rank: end.status for rank, end in at.ends.items()}
    for rank, record in at.exits.items():
        if states.get(rank) == "finished" and has_crashed(record):
            states[rank] = "failed"
        elif rank not in states and (record.exit_code or record.signal or record.unexplained):
            states[rank] = "stopped" if record.by_launcher else "failed"
    return states


def _state(found: Diagnosis) -> RunState:
    return "stopped" if found.cause in STOPPED_BY else "failed"


def _last_step(at: RunAt) -> str | None:
    unit = at.run.facts.step_unit or "step"
    return None if at.step is None or unit == "reading" else f"{unit} {at.step:,}"


def _will_restart(at: RunAt) -> bool:
    if at.quiet_s > RESTART_S or last_exit(at) or stopped_on_nan(at):
        return False
    if any(proc.start.may_restart for proc in at.procs.values()):
        return True
    if at.attempt is not at.run.attempts[-1]:
        following = at.run.attempts[len(at.attempts)].number
        notes = (note for parsed in at.run.parsed_logs for note in parsed.notes)
        return any(isinstance(note, Restart) and note.attempt == following for note in notes)
    parsed = next((parsed for parsed in at.run.parsed_logs if parsed.launches), None)
    if parsed is None or _refused(at):
        return False
    launch = parsed.launches[-1]
    restarts = [note for note in parsed.notes if isinstance(note, Restart) and note.line > launch.line]
    return sum((note.attempt or 0) <= at.attempt.number for note in restarts) < (launch.max_restarts or 0)


def _refused(at: RunAt) -> Diagnosis | None:
    """The harness refused to run the script. Its message has the cause and the fix, and blames no rank."""
    for rank, end in at.ends.items():
        if end.error and end.error.type == "Refusal":
            message = f"The harness stopped the job: {end.error.message}"
            evidence = Evidence(at.procs[rank].path, end.line, end.error.message)
            return Diagnosis("exception", None, None, message, "See docs/scripts.md.", (evidence,))
    return None


def _hung_when_stopped(at: RunAt, hang_after: float | None) -> Diagnosis | None:
    """A job that hangs is often ended by its time limit or by a user, and neither is the cause."""
    ends = [proc.ended for proc in at.procs.values() if proc.end]
    first = min([*ends, *(time for _, _, time in at.stop_signals())], default=at.run.last_time)
    return judge_alive(before, hang_after).diagnosis if (before := _just_before(at, first)).alive else None


def _hang_at(at: RunAt, time: float) -> Diagnosis | None:
    before = _just_before(at, time)
    return diagnose_hang(before) if math.isfinite(time) and before.alive else None


def _just_before(at: RunAt, time: float) -> RunAt:
    return RunAt(at.run, Moment(at.attempt.number, time=time - 1e-3), 0.0)


def _vanished(at: RunAt, found: Diagnosis | None) -> Diagnosis | None:
    """For ranks with neither an end nor an exit record: their node was lost, or their launcher was."""
    since = math.inf if at.quiet_s > VANISHED_S else (at.now or 0) - VANISHED_S
    gone = [proc for proc in at.alive if next_record_due(at, proc) + at.unread_s(proc) < since]
    hosts = {proc.host for proc in gone}
    if len(hosts) != 1 or len(gone) == len(at.procs) or (found and found.host not in (None, *hosts)):
        return None
    host, ranks = gone[0].host, [proc.rank for proc in gone]
    whole = all(proc in gone for proc in at.procs.values() if proc.host == host)
    cause = "node_failure" if whole else "peer_lost"
    phrase = words.ranks_phrase(ranks)
    who = f"Node {host}, with {phrase}," if whole else f"{words.sentence(phrase)} ({host})"
    others = words.counted(len(at.procs) - len(gone), "other rank")
    message = f"{who} stopped logging after {_last_step(at) or 'its start'}. {others} went down with it."
    beat = gone[0].last_beat(at.moment.time)
    last = Evidence(gone[0].path, beat.line if beat else None, "The log ends without an end record.")
    rank = ranks[0] if whole or len(ranks) == 1 else None
    return Diagnosis(cause, rank, host, message, ADVICE[cause], (last, *(found.evidence if found else ())))
