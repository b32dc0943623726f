"""Tells the errors that stopping a job causes from those that would have ended it anyway."""

import re
import signal

from dmon.health.failure.causes import CRASH_SIGNALS
from dmon.health.failure.evidence import follows, is_reported_late, signal_of
from dmon.health.failure.own_errors import LOST_A_CHILD
from dmon.health.failure.recovery import is_uncaught
from parsers.failures.finding import Finding
from parsers.failures.tracebacks import is_raised_by_agent

# An error by which a script or a library passes a signal on.
_OF_A_SIGNAL = re.compile(r"(?i)sig(?:term|int|usr|hup|nal)|interrupt|terminat|cancel|preempt|requeue|exit\b")
_IN_A_HANDLER = re.compile(r"(?i), in \w*(?:handle|sig(?:term|usr|nal)|on_term)\w*\n +raise ")
# What a process raises as it is torn down, and finds its files, workers and peers gone.
_TEARDOWN = re.compile(
    r"(?i)shut(?:ting )?down|clos(?:ed|ing)|connect|reentrant|abort|initiali[sz]ed|stop|process|worker"
)


def without_effects(findings: list[Finding], outside: list[Finding]) -> list[Finding]:
    # Of many copies of a notice, the first in each file has all the effects.
    stops = {(each.file, each.cause, _is_ctrl_c(each)): each for each in reversed(outside)}.values()
    return [each for each in findings if not any(_is_effect(each, stop) for stop in stops)]


def _is_ctrl_c(stop: Finding) -> bool:
    return "KeyboardInterrupt" in stop.summary or signal.SIGINT in (signal_of(stop), stop.code)


def _is_effect(finding: Finding, stop: Finding) -> bool:
    if is_reported_late(finding) and (stop.cause == "interrupted" or "evicted" in stop.facts):
        return False
    if _is_ctrl_c(stop):
        return follows(finding, stop) or _is_noise_of_ctrl_c(finding)
    if _is_crash_after_signal(finding, stop):
        return False
    if stop.cause == "interrupted":
        return follows(finding, stop)
    # In another file with no times, a stated reason such as a time limit outranks all but a fatal error.
    unordered = finding.file != stop.file and None in (finding.time, stop.time)
    return follows(finding, stop) or (unordered and not (finding.fatal and finding.role == "own"))


def _is_noise_of_ctrl_c(error: Finding) -> bool:
    """Ctrl-C reaches every thread and child, and some print their errors before the main thread does."""
    if error.role not in ("own", "victim") or error.cause not in ("exception", "peer_lost", "dataloader"):
        return False
    return not error.fatal and (not is_uncaught(error) or bool(LOST_A_CHILD.search(error.summary)))


def _is_crash_after_signal(error: Finding, stop: Finding) -> bool:
    """Whether a process outlived a signal, and then died of something that the signal does not explain."""
    # These only tell the script something. Nobody tears the job down after them.
    is_a_notice = signal_of(stop) in (signal.SIGUSR1, signal.SIGUSR2)
    if error.role == "exit":
        return is_a_notice and signal_of(error) in (*CRASH_SIGNALS, signal.SIGKILL)
    if error.role != "own" or not (error.fatal or is_uncaught(error)):
        return False
    # The scheduler's reason for ending a job stands, unless the checkpoint then found no room.
    if error.cause == "disk_full" or "DUE TO" in stop.summary or stop.cause == "node_failure":
        return error.cause == "disk_full"
    if (
        _OF_A_SIGNAL.search(error.summary)
        or _IN_A_HANDLER.search(error.text)
        or is_raised_by_agent(error.text)
    ):
        return False
    if is_a_notice or error.cause in ("gpu_oom", "host_oom", "nan_loss"):
        return True
    is_teardown = _TEARDOWN.search(error.summary) or LOST_A_CHILD.search(error.summary)
    in_a_queue = "/multiprocessing/" in error.text.rpartition("File ")[2]
    return error.cause == "exception" and not (is_teardown or in_a_queue)
