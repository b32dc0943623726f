"""Judges a command under `dmon run` that has failed where none of its ranks has."""

import signal

from dmon.health import stacks
from dmon.health.results import Diagnosis, Evidence, Verdict
from dmon.model.run_at import RunAt
from parsers.events import CommandExit

# As Python and as a shell give them.
_STOPS = {
    code for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) for code in (-number, 128 + number)
}


def last_exit(at: RunAt) -> tuple[CommandExit, str] | None:
    """With its file. None if anything has been started since."""
    begun = [proc.began for proc in at.procs.values()]
    begun += [
        at.run.time_of(each, launch.time) for each in at.run.parsed_logs for launch in each.launches[-1:]
    ]
    exits = (each for each in at.launcher_notes(CommandExit) if each[2] >= max(begun, default=0.0))
    return next(((note, path) for note, path, _ in exits), None)


def explained_by_command(at: RunAt, verdict: Verdict) -> Verdict:
    if at.alive or verdict.state in ("failed", "stopped") or not (found := last_exit(at)):
        return verdict
    note, path = found
    code, has_trained = note.exit_code, len(at.attempt_curve()) > 0 and verdict.state == "finished"
    if code in _STOPS and has_trained:
        return verdict
    if error := note.error:
        place = stacks.code_location(error.traceback)
        what = f"raised {error.type}: {error.message}".splitlines()[0].removesuffix(
            ": "
        ) + f" {place}" * bool(place)
    else:
        what = "ended" if code is None else f"got signal {-code}" if code < 0 else f"exited with code {code}"
    when = "The ranks had finished when" if has_trained else "Before anything trained,"
    evidence = Evidence(path, note.line, error.traceback if error else f"The command {what}.")
    advice = "Fix the error in that traceback." if error else "The command's own output says why."
    cause = "interrupted" if code in _STOPS else "exception"
    diagnosis = Diagnosis(cause, None, None, f"{when} the command {what}.", advice, (evidence,))
    return Verdict("stopped" if code in _STOPS else "failed", diagnosis)
