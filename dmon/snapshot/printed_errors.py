"""The errors that ended the earlier attempts of a printed log, which holds several."""

from dmon.model.attempt import Attempt
from dmon.model.run_at import RunAt


def error_of(at: RunAt, attempt: Attempt) -> str | None:
    """The last line of its traceback."""
    logs = () if attempt.procs else at.run.job_of(attempt).logs
    found = (log.tail.errors_before.get(attempt.own_number + 1) for log in logs)
    return next((each.summary for each in found if each), None)


def abandoned_attempt(at: RunAt) -> str | None:
    """A sentence on the last attempt that failed and was not resumed. It may be another training."""
    firsts = [at.attempt_curve(attempt=each).step[:1].tolist() for each in at.attempts]
    for index in reversed(range(len(firsts) - 1)):
        # Later attempts have replaced its steps from the job's first on.
        is_replaced = firsts[index] and firsts[0] and at.replaced_from[index] <= firsts[0][0]
        if is_replaced and (error := error_of(at, at.attempts[index])):
            return f"Attempt {index + 1} failed ({error}), and training began again from the start."
    return None
