"""Decides which errors of a plain log still stand, and which the job has trained on past."""

import math
import re
from bisect import bisect

import numpy as np

from dmon.health.failure.evidence import ERRORS, with_role
from dmon.model.reading.log_file import LogFile
from dmon.model.run_at import RunAt
from parsers.events import LINE, STEP, TIME, Floats
from parsers.failures.finding import Finding

# An error in one file is over when another logs a step this much later, by its own time or the file's.
OUTDATED_S = 30.0
# The same for an error that was not caught. A dying process may upload for minutes before it flushes.
UNCAUGHT_OUTDATED_S = 300.0
# After this long any output shows that the job went on. No process takes so long to exit.
LONG_OUTDATED_S = 3600.0
# A progress bar is drawn once more after a traceback. A log that ends so has failed once it is this quiet.
LAST_REDRAW_QUIET_S = 60.0
# Python holds back 8 KiB of standard output. Twice that, with a launcher's marks, is no flushed buffer.
BUFFER_BYTES = 16 << 10
# Steps that reach the file this far apart were not flushed together.
SEPARATE_WRITES_S = 2.0
# A bar is not buffered, and a dying process draws it at most twice more.
BAR_ADVANCES = 3
# More steps than follow any error that is still kept.
RECENT_ROWS = 1000
_BAR_COUNT = re.compile(rb"(\d+)(?:/\d+|it) \[\d+:\d\d")
_REPEATS_A_STEP = re.compile(rb"(?i)summary|wandb:|\d%\||it/s|s/it")
_SAVES = re.compile(r"(?i)save|saving|checkpoint|ckpt|serializ")
_RESUMES = re.compile(
    rb"(?i)resum|restor|restart|relaunch|trying again|load\w* (?:\w+ ){0,3}(?:checkpoint|ckpt)"
)


def last_line(findings: list[Finding]) -> int:
    return max((each.line for each in findings), default=0)


def is_uncaught(error: Finding) -> bool:
    """Whether the error ended its process, by its traceback's first frame or by torch's mark."""
    is_marked = error.fatal and error.reach == "unknown" and error.text.startswith("Traceback")
    return error.role != "hint" and (error.reach == "uncaught" or is_marked)


def was_caught(error: Finding) -> bool:
    """Whether the process outlived the error: a function caught it, or the top level logged it."""
    if error.relayed or "spawned" in error.facts:
        return False
    return error.reach == "caught" or ("logged" in error.facts and not is_uncaught(error))


def standing_among_steps(log: LogFile, findings: list[Finding], at: RunAt, finished: bool) -> list[Finding]:
    """For a file that has steps of its own."""
    before_last, last = log.parsed.last_step_lines
    after = [each for each in findings if each.line >= last]
    # Steps that overflow are logged like any others, so the overflows among the last ones all count.
    overflows = [each for each in findings if "scale" in each.facts and each.line < last]
    lasting = overflows if last_line(overflows) >= max(before_last, last - 2) else []
    earlier = [
        each for each in findings if (log.parsed.resumed_at.get(log.parsed.attempt) or 0) <= each.line < last
    ]
    ended = bool(with_role(after, "exit", "victim", "waiting"))
    if not ended:
        caught = sorted(each.line for each in after if each.reach == "caught")
        passed = set(
            caught[: bisect(caught, False, key=lambda line: not _bar_advances(log.tail.text_after(line)))]
        )
        after = [each for each in after if each.line not in passed]
    # A launcher that reported an end before further steps has restarted the job since.
    ends = [each for each in with_role(earlier, "exit", "outside") if not is_uncaught(each)]
    restart = last_line([each for each in ends if ended or each.line <= before_last])
    earlier = [each for each in earlier if each.line > restart and "scale" not in each.facts]
    if ended and not with_role(after, "own"):
        recent = [each for each in earlier if each.fatal or each.line > before_last]
    else:
        recent = []
    standing = [
        f for f in earlier if f in recent or (f.role != "hint" and not _went_on(f, log, at, finished))
    ]
    return lasting + standing + after


def _went_on(error: Finding, log: LogFile, at: RunAt, finished: bool) -> bool:
    """Whether the steps below an error were trained after it."""
    before_last, _ = log.parsed.last_step_lines
    is_one_step = error.line > before_last
    if error.reach == "caught" and not is_one_step:
        return True
    text = log.tail.text_after(error.line)
    if error.role == "outside" and not is_uncaught(error):
        return not is_one_step
    if len(text) > BUFFER_BYTES or _bar_advances(text):
        return True
    tables = [table.data for table in log.parsed.tables.values() if len(table)]
    had_steps = any(rows[LINE, 0] <= error.line for rows in tables)
    if is_one_step and not is_uncaught(error):
        if not had_steps:
            return error.reach == "caught" or at.quiet_s <= UNCAUGHT_OUTDATED_S
        repeats = _REPEATS_A_STEP.search(text)
        return before_last > 0 and (
            at.quiet_s <= LAST_REDRAW_QUIET_S or (error.reach == "caught" and not repeats)
        )
    if not is_uncaught(error):
        # Standard output may have been held back whole, which shows once nothing more comes.
        return had_steps or finished or error.fatal or at.quiet_s <= UNCAUGHT_OUTDATED_S
    later = [rows[:, -RECENT_ROWS:][:, rows[LINE, -RECENT_ROWS:] > error.line] for rows in tables]
    steps = np.concatenate([rows[STEP] for rows in later])
    arrivals = [time for time, step in at.run.arrivals if step >= steps.min(initial=np.inf)]
    if arrivals and arrivals[-1] - arrivals[0] > SEPARATE_WRITES_S:
        return True
    # A logger writes each line at once. Python flushes before a traceback too, except under `-m`.
    is_logged = any(np.isfinite(rows[TIME]).sum() > 1 for rows in later)
    is_of_a_child = finished and not is_one_step and not error.fatal and "runpy" not in error.text
    first_step = min(rows[LINE, 0] for rows in tables)
    begins_again = not error.fatal and first_step > 1 and log.tail.repeats_first_line(text)
    is_new_start = begins_again or _RESUMES.search(
        text.rpartition((error.chained or error).summary.encode())[2]
    )
    return had_steps and bool(is_logged or is_of_a_child or is_new_start or _recurs(error, log, tables))


def _recurs(error: Finding, log: LogFile, tables: list[Floats]) -> bool:
    """Whether such tracebacks stand between steps again and again, as those of code that a job runs."""
    lines = np.sort(np.concatenate([rows[LINE, -RECENT_ROWS:] for rows in tables]))
    alike = [each.line for each in log.tail.findings if each.reach == "uncaught" and not each.fatal]
    return not error.fatal and len(set(lines.searchsorted(alike).tolist()) - {0, len(lines)}) > 1


def _bar_advances(text: bytes) -> bool:
    return len(set(_BAR_COUNT.findall(text))) >= BAR_ADVANCES


def standing_beside_steps(log: LogFile, findings: list[Finding], others: list[LogFile]) -> list[Finding]:
    """For a file without steps, such as a job's .err, beside `others` that have them."""
    is_log = log.spec.role == "log"
    went_on = all(each.role == "hint" for other in others for each in other.findings_after_last_step)
    if is_log and went_on and any(_is_outdated(log, findings, other) for other in others):
        return []
    since = max(other.parsed.last_time for other in others) - OUTDATED_S
    past = last_line([each for each in findings if each.time is not None and each.time < since])
    # Slurm's message at the end of an attempt is followed by a few of its effects.
    findings = [each for each in findings if each.line > past] if is_log else findings
    if past and not with_role(findings, "own", "outside", "waiting"):
        return []
    # A bare traceback may be of an error that was caught hours before the job was ended from outside.
    outside = with_role(findings, "outside")
    if outside and not any(each.line < outside[0].line for each in with_role(findings, "exit")):
        return [each for each in findings if each.fatal or each.role != "own" or is_uncaught(each)]
    return findings


def _is_outdated(log: LogFile, findings: list[Finding], other: LogFile) -> bool:
    later_s = other.last_write - log.last_write
    if not any(map(is_uncaught, findings)):
        return later_s > OUTDATED_S
    ends_in_a_step = other.parsed.last_step_lines[1] >= other.tail.lines_read
    return later_s > (UNCAUGHT_OUTDATED_S if ends_in_a_step else LONG_OUTDATED_S)


def fails_at_the_end(log: LogFile, findings: list[Finding], at: RunAt) -> bool:
    """For a job that has done all its steps, or says so. As ranks exit, the rest harmlessly lose peers."""
    faults = [each for each in with_role(findings, "own", "waiting") if each.cause != "rendezvous"]
    exits = with_role(findings, "exit")
    if not faults:
        return any(each.code for each in exits) and not with_role(findings, *ERRORS, "outside")
    if exits or any(each.fatal or is_uncaught(each) for each in faults):
        return True
    reached_total = bool(at.total_steps and (at.step or 0) >= at.total_steps)
    if log.parsed.last_step_lines[1]:
        if any(f.reach == "unknown" and f.text.startswith("Traceback") for f in faults):
            return True
        # Nothing shows that the script went on after a traceback that is its last output.
        last_words = (f for f in faults if f.line > (log.parsed.facts.outcome_line or 0))
        if any(_ends_the_file(f, log) and "logged" not in f.facts for f in last_words):
            return True
        if at.run.facts.outcome and reached_total:
            return False
        # Without a total, training is known to be over only if the closing line is above the error.
        closing_line = log.parsed.facts.outcome_line or math.inf
        is_over = reached_total or (not at.total_steps and closing_line < min(f.line for f in faults))
        return not (is_over and all(map(_spares_the_result, faults)))
    # Nothing orders this file against the steps, so only an error that ends it counts.
    return any(f.reach == "unknown" and _ends_the_file(f, log) for f in faults)


def _ends_the_file(error: Finding, log: LogFile) -> bool:
    return error.text.startswith("Traceback") and error.line + error.text.count("\n") >= log.tail.lines_read


def _spares_the_result(error: Finding) -> bool:
    """Whether an error after the last step was caught, and shows no sign that the model went unsaved."""
    return error.reach == "caught" and error.cause == "exception" and not _SAVES.search(error.text)
