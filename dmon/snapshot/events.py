"""The events of a run, to which a replay can jump: starts, checkpoints, notes, alerts and its end."""

from collections.abc import Iterator

from dmon import words
from dmon.health.results import ENDED, Alert, Diagnosis, Verdict
from dmon.model import pace
from dmon.model.run_at import RunAt
from dmon.model.timeline import Timeline
from dmon.snapshot.joins import JobEvents
from dmon.snapshot.printed_errors import error_of
from dmon.snapshot.values import RunEvent


def run_events(
    at: RunAt, timeline: Timeline, verdict: Verdict, alerts: list[Alert], jobs: JobEvents
) -> Iterator[RunEvent]:
    position, lost = timeline.position_at(at.moment), pace.steps_lost(at)
    starts = {span.attempt: span.start for span in timeline.spans}
    # Where the attempts so far have got to.
    reached, ended = None, timeline.start
    for index, attempt in enumerate(at.attempts):
        first = next(map(int, at.attempt_curve(attempt=attempt).step[:1]), None)
        start = starts.get(attempt.number, ended)
        if index == 0:
            ranks = f" with {words.counted(len(attempt.procs), 'rank')}" if attempt.procs else ""
            yield RunEvent("start", first, start, f"Started{ranks}.")
        else:
            again = f", {words.counted(lost[index - 1], 'step')} lost" if lost[index - 1] else ""
            since = "" if first is None else f" from step {first:,}"
            yield RunEvent("restart", first, start, f"Attempt {index + 1} began{since}{again}.")
        yield from jobs.notes(attempt, reached if first is None else first, start)
        procs = reversed(attempt.procs.values())
        by_step = {each.step: (each, proc.clock_offset) for proc in procs for each in proc.checkpoints}
        for saved, clock_offset in by_step.values():
            if (time := saved.time + clock_offset) <= position:
                yield RunEvent("checkpoint", saved.step, time, f"Saved {saved.path}.")
        if len(steps := at.attempt_curve(attempt=attempt).step):
            reached, ended = int(steps[-1]), timeline.position_of(steps[-1], attempt.number)
        if attempt is not at.attempt:
            ended = max(
                [
                    ended,
                    start,
                    *(proc.ended for proc in attempt.procs.values() if proc.end and timeline.timed),
                ]
            )
            if error := error_of(at, attempt):
                yield RunEvent("failure", reached, ended, f"Attempt {index + 1} failed: {error}")
            yield from jobs.ending(attempt, reached, ended)
    yield from _notes(at, position)
    for alert in alerts:
        yield RunEvent(
            "alert", alert.step, timeline.position_of(alert.seen_step, alert.attempt), alert.history
        )
    if verdict.diagnosis:
        yield diagnosed_end(verdict.diagnosis, at.step, position)
    elif verdict.state in ENDED:
        yield RunEvent("end", at.step, position, f"{words.sentence(verdict.state)}.")


def diagnosed_end(found: Diagnosis, step: int | None, position: float) -> RunEvent:
    return RunEvent("planned" if found.planned else "failure", step, position, found.message)


def _notes(at: RunAt, position: float) -> Iterator[RunEvent]:
    """Each message once, though every attempt repeats it."""
    seen: set[str] = set()
    for proc in (proc for attempt in at.attempts for proc in attempt.procs.values()):
        for note in proc.notes:
            if (time := note.time + proc.clock_offset) <= position and note.message not in seen:
                seen.add(note.message)
                yield RunEvent("note", note.step, time, note.message)
