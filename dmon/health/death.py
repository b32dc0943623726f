"""Says whether a run has died or was stopped, and why."""

import math
from dataclasses import replace

from dmon import words
from dmon.health import hang
from dmon.health.cause.advice import ADVICE
from dmon.health.cause.from_harness import case_from_harness, outside_clues
from dmon.health.cause.from_text import case_from_text
from dmon.health.cause.reasoning import diagnose
from dmon.health.findings import Diagnosis, Evidence, State, Verdict
from dmon.model.cut import Cut
from dmon.model.timeline import Moment
from parsers.events import Hang, Launch, Restart, Signal

STOPPED_BY = ("interrupted", "time_limit", "preempted")
# A launcher that has restarts left begins the next attempt within this time, or is gone itself.
RESTART_S = 120.0
# A rank that has neither ended nor written for this long, while its peers died, has vanished.
VANISHED_S = 6.0


def judge_text(cut: Cut, finished: bool) -> Verdict | None:
    """None for a run without the harness that is alive, or that ended well."""
    case = case_from_text(cut, finished, _reached(cut)) if cut.is_latest else None
    if case is None or (found := diagnose(case)) is None:
        return None
    return Verdict(_state(found), found, {} if found.rank is None else {found.rank: "failed"})


def judge_harness(cut: Cut) -> Verdict | None:
    """None for a run under the harness that is alive, or that ended well."""
    states = _ended_ranks(cut)
    # A job that is killed whole writes nothing more, and only Slurm's words tell.
    killed_whole = cut.quiet_s > hang.STALE_S and len(states) < len(cut.lives) and bool(outside_clues(cut))
    if not killed_whole and not {"failed", "stopped"} & set(states.values()):
        return None
    found = cause_of_end(cut)
    if found and found.cause == "node_failure":
        states |= {life.rank: "silent" for life in cut.living if life.host == found.host}
    job_id = next((life.start.job_id for life in cut.lives.values()), None)
    if found and found.cause == "interrupted" and job_id:
        found = replace(
            found, advice=f"sacct -j {job_id} says whether it was cancelled, preempted or out of time."
        )
    if found and found.cause in STOPPED_BY and (hung := _hung_when_stopped(cut)):
        return Verdict("stopped", replace(hung, message=f"{hung.message} {found.message}"), states)
    state = _state(found) if found else "failed" if "failed" in states.values() else "stopped"
    if found and found.rank is not None:
        states = {rank: "stopped" if its == "failed" else its for rank, its in states.items()} | {
            found.rank: "failed"
        }
    if state == "failed" and _will_restart(cut):
        return Verdict("starting", None, states, f"Restarting. {found.message if found else ''}".rstrip())
    return Verdict(state, found, states)


def cause_of_end(cut: Cut) -> Diagnosis | None:
    found = _refused(cut) or _hung_until_ended(cut) or diagnose(case_from_harness(cut, _reached(cut)))
    if found is None or (found.cause in ("peer_lost", "collective_timeout", "node_failure") and cut.lives):
        found = _vanished(cut, found) or found
    if found and found.cause == "collective_timeout" and found.rank is None:
        hung = _hang_at(cut, cut.first_failure_time)
        found = (
            replace(hung, cause=found.cause, evidence=hung.evidence + found.evidence)
            if hung and hung.rank is not None
            else found
        )
    return found


def _ended_ranks(cut: Cut) -> dict[int, str]:
    states: dict[int, str] = {
        rank: end.status for rank, life in cut.lives.items() if (end := life.end_by(cut.moment.time))
    }
    for rank, record in cut.exits.items():
        if rank not in states and (record.exit_code or record.signal):
            states[rank] = "stopped" if record.by_launcher else "failed"
    return states


def _state(found: Diagnosis) -> State:
    return "stopped" if found.cause in STOPPED_BY else "failed"


def _reached(cut: Cut) -> str | None:
    unit = cut.run.facts.step_unit or "step"
    return None if cut.step is None or unit == "reading" else f"{unit} {cut.step:,}"


def _will_restart(cut: Cut) -> bool:
    if cut.quiet_s > RESTART_S:
        return False
    if cut.attempt is not cut.run.attempts[-1]:
        following = cut.run.attempts[len(cut.attempts)].number
        return any(
            isinstance(note, Restart) and note.attempt == following
            for h in cut.run.histories
            for note in h.notes
        )
    history = next((history for history in cut.run.histories if history.launches), None)
    if history is None or _refused(cut):
        return False
    launch: Launch = history.launches[-1]
    restarts = [note for note in history.notes if isinstance(note, Restart) and note.line > launch.line]
    return sum((note.attempt or 0) <= cut.attempt.number for note in restarts) < (launch.max_restarts or 0)


def _refused(cut: Cut) -> Diagnosis | None:
    """The harness's own sentence has the cause and the way out, and no rank is to blame."""
    for life in cut.lives.values():
        if (end := life.end_by(cut.moment.time)) and end.error and end.error.type == "Refusal":
            message, advice = f"The harness stopped the job: {end.error.message}", "See docs/scripts.md."
            return Diagnosis(
                "exception", None, None, message, advice, (Evidence(life.path, end.line, end.error.message),)
            )
    return None


def _hung_until_ended(cut: Cut) -> Diagnosis | None:
    """Where --hang-timeout ended the attempt, the hang is its cause."""
    times = [time for _, _, time in cut.launcher_notes(Hang)]
    return _hang_at(cut, min(times)) if times else None


def _hung_when_stopped(cut: Cut) -> Diagnosis | None:
    """A job that hangs is often ended by its time limit or by a person, and neither is the cause."""
    ends = [life.end.time + life.clock_offset for life in cut.lives.values() if life.end]
    first = min([*ends, *(time for _, _, time in cut.launcher_notes(Signal))], default=cut.run.last_time)
    before = Cut(cut.run, Moment(cut.attempt.number, time=first - 1e-3), 0.0)
    return hang.judge_living(before, None).diagnosis if before.living else None


def _hang_at(cut: Cut, time: float) -> Diagnosis | None:
    if not math.isfinite(time):
        return None
    before = Cut(cut.run, Moment(cut.attempt.number, time=time - 1e-3), 0.0)
    return hang.name_culprit(before) if before.living else None


def _vanished(cut: Cut, found: Diagnosis | None) -> Diagnosis | None:
    """Ranks that left no end and whose launcher saw none either: their whole node went, or their
    launcher did.
    """
    gone = [
        life
        for life in cut.living
        if (cut.now or 0) - hang.last_heard(cut, life) > VANISHED_S or cut.quiet_s > VANISHED_S
    ]
    hosts = {life.host for life in gone}
    if len(hosts) != 1 or len(gone) == len(cut.lives) or (found and found.host not in (None, *hosts)):
        return None
    host, ranks = gone[0].host, [life.rank for life in gone]
    whole = all(life in gone for life in cut.lives.values() if life.host == host)
    cause = "node_failure" if whole else "peer_lost"
    who = (
        f"Node {host}, with {words.ranks_phrase(ranks)},"
        if whole
        else f"{words.ranks_phrase(ranks).capitalize()} ({host})"
    )
    others = words.counted(len(cut.lives) - len(gone), "other rank")
    message = f"{who} fell silent after {_reached(cut) or 'its start'}. {others} went down with it."
    beat = gone[0].last_beat(cut.moment.time)
    last = Evidence(gone[0].path, beat.line if beat else None, "The log ends without an end record.")
    rank = ranks[0] if whole or len(ranks) == 1 else None
    return Diagnosis(cause, rank, host, message, ADVICE[cause], (last, *(found.evidence if found else ())))
