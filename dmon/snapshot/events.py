"""The events of a run, in the order they happened."""

from dmon import words
from dmon.health.findings import ENDED, Alert, Verdict
from dmon.model.reading.table import Derived
from dmon.model.run_at import RunAt
from dmon.model.timeline import Timeline
from dmon.snapshot.values import RunEvent


def run_events(
    at: RunAt,
    timeline: Timeline,
    position: float,
    verdict: Verdict,
    alerts: list[Alert],
    lost: list[int],
    failures: list[RunEvent],
) -> tuple[RunEvent, ...]:
    found = list(failures)
    begins = {number: start for number, start, _, _ in timeline.spans}
    for index, attempt in enumerate(at.attempts):
        first = next(map(int, at.attempt_curve(attempt, Derived.STEP).step[:1]), None)
        start = begins.get(attempt.number, timeline.start)
        if index == 0:
            ranks = f" with {words.counted(len(attempt.procs), 'rank')}" if attempt.procs else ""
            found.append(RunEvent("start", first, start, f"Started{ranks}."))
        else:
            again = f", {words.counted(lost[index - 1], 'step')} lost" if lost[index - 1] else ""
            since = "" if first is None else f" from step {first:,}"
            found.append(RunEvent("restart", first, start, f"Attempt {index + 1} began{since}{again}."))
        saved = {
            saved.step: (saved.time + proc.clock_offset, saved.path)
            for proc in reversed(attempt.procs.values())
            for saved in proc.checkpoints
        }
        found += [
            RunEvent("checkpoint", step, time, f"Saved {path}.")
            for step, (time, path) in saved.items()
            if time <= position
        ]
    for alert in alerts:
        passed = "" if alert.end_step is None else f" Passed at step {alert.end_step:,}."
        found.append(
            RunEvent(
                "alert",
                alert.step,
                timeline.position_of(alert.seen_step, alert.attempt),
                alert.message + passed,
            )
        )
    if verdict.diagnosis:
        found.append(RunEvent("failure", at.step, position, verdict.diagnosis.message))
    elif verdict.state in ENDED:
        found.append(RunEvent("end", at.step, position, f"{words.sentence(verdict.state)}."))
    return tuple(sorted(found, key=lambda event: event.position))
