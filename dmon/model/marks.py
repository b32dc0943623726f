"""The events of a run, in the order they happened."""

from dmon import words
from dmon.health.findings import ENDED, Alert, Verdict
from dmon.model.cut import Cut
from dmon.model.timeline import Timeline
from dmon.reading.table import ANY_READING
from dmon.snapshot import Mark


def marks(
    cut: Cut,
    timeline: Timeline,
    position: float,
    verdict: Verdict,
    alerts: list[Alert],
    lost: list[int],
    deaths: list[Mark],
) -> tuple[Mark, ...]:
    found = list(deaths)
    begins = {number: at for number, at, _, _ in timeline.spans}
    for index, attempt in enumerate(cut.attempts):
        first = next(map(int, cut.attempt_curve(attempt, ANY_READING).step[:1]), None)
        at = begins.get(attempt.number, timeline.start)
        if index == 0:
            ranks = f" with {words.counted(len(attempt.lives), 'rank')}" if attempt.lives else ""
            found.append(Mark("start", first, at, f"Started{ranks}."))
        else:
            again = f", {words.counted(lost[index - 1], 'step')} lost" if lost[index - 1] else ""
            since = "" if first is None else f" from step {first:,}"
            found.append(Mark("restart", first, at, f"Attempt {index + 1} began{since}{again}."))
        saved = {
            saved.step: (saved.time + life.clock_offset, saved.path)
            for life in reversed(attempt.lives.values())
            for saved in life.checkpoints
        }
        found += [
            Mark("checkpoint", step, time, f"Saved {path}.")
            for step, (time, path) in saved.items()
            if time <= position
        ]
    for alert in alerts:
        passed = "" if alert.end_step is None else f" Passed at step {alert.end_step:,}."
        found.append(
            Mark(
                "alert",
                alert.step,
                timeline.position_of(alert.seen_step, alert.attempt),
                alert.message + passed,
            )
        )
    if verdict.diagnosis:
        found.append(Mark("failure", cut.step, position, verdict.diagnosis.message))
    elif verdict.state in ENDED:
        found.append(Mark("end", cut.step, position, f"{words.sentence(verdict.state)}."))
    return tuple(sorted(found, key=lambda mark: mark.position))
