"""What became of the work of a job that was stopped, which decides whether to resume it."""

from dataclasses import replace

from dmon import words
from dmon.health import silence
from dmon.health.results import Alert, Diagnosis, Evidence
from dmon.model.run_at import RunAt
from parsers.events import Checkpoint, Signal

# With this exit code a job asks to be started again.
EXIT_REQUEUE = 75


def as_planned(at: RunAt, cause: str) -> Diagnosis | None:
    """For a job that saved its last step, and then asked to be started again."""
    leaving = [end for end in at.ends.values() if end.exit_code == EXIT_REQUEUE]
    saved = _last_checkpoint(at)
    if not leaving or saved is None or saved.step < (at.step or 0):
        return None
    if any(failed.step >= saved.step for proc in at.procs.values() for failed in proc.failed_checkpoints):
        return None
    signals = [*(end.signal for end in leaving), *(note.signal for note, _, _ in at.launcher_notes(Signal))]
    after = next((f" after {name}" for name in signals if isinstance(name, str)), "")
    message = f"Saved step {saved.step:,}{after}, and stopped as planned."
    return Diagnosis(cause, None, None, message, "Start it again to go on from there.", planned=True)


def as_stated(at: RunAt) -> Diagnosis | None:
    """For a plain log in which the script only says that it has failed or stopped."""
    facts = at.run.facts
    path = next((each.path for each in at.run.parsed_logs if each.facts.outcome == facts.outcome), None)
    if path is None or facts.outcome_text is None:
        return None
    evidence = (Evidence(path, facts.outcome_line, facts.outcome_text),)
    if facts.outcome == "failed":
        message = f"The log says that the job failed: {facts.outcome_text.rstrip('.')}."
        return Diagnosis("exception", None, None, message, "Read the output above that line.", evidence)
    planned = bool(facts.outcome_is_planned)
    message = f"The log says that the job stopped{' as planned' * planned}: {facts.outcome_text.rstrip('.')}."
    advice = "To go on, start it again from its last checkpoint."
    return Diagnosis("interrupted", None, None, message, advice, evidence, planned)


def with_failed_save(found: Diagnosis, at: RunAt, alerts: list[Alert]) -> Diagnosis:
    """The usual advice for a stopped job is to resume it, which takes a checkpoint."""
    failed = next((a for a in alerts if a.kind == "checkpoint_failed" and a.end_step is None), None)
    if failed is None or found.planned:
        return found
    saved = _last_checkpoint(at)
    last = f"The last one saved is of step {saved.step:,}." if saved else "The run has saved no checkpoint."
    message = f"{found.message} {failed.message} {last}"
    return replace(found, message=message, advice="Fix that before the job is started again.")


def with_silence(found: Diagnosis, at: RunAt, hang_after: float | None) -> Diagnosis:
    """More time does not help a job that had stood still. Under the harness its hang is the diagnosis."""
    if at.procs or (silent_s := silence.before_stop_s(at, hang_after)) is None:
        return found
    message = f"{found.message} It had logged no step for {words.duration(silent_s)} by then."
    advice = "Before you submit it again, find out whether it hung or only buffered its output."
    return replace(found, message=message, advice=advice)


def with_divergence(found: Diagnosis, diverged: Diagnosis | None) -> Diagnosis:
    if diverged is None:
        return found
    message, evidence = f"{found.message} {diverged.message}", found.evidence + diverged.evidence
    return replace(found, message=message, advice=diverged.advice, evidence=evidence, planned=False)


def _last_checkpoint(at: RunAt) -> Checkpoint | None:
    procs = (proc for attempt in at.attempts for proc in attempt.procs.values())
    saves = [(each.time + proc.clock_offset, each) for proc in procs for each in proc.checkpoints]
    by_now = (save for save in saves if save[0] <= at.moment.time)
    return max(by_now, key=lambda save: save[0], default=(0, None))[1]
