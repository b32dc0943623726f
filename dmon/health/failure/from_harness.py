"""Collects the evidence of a failure from the harness's records, which say how each rank ended."""

import signal
from dataclasses import replace

from dmon.health.failure.caught_exit import error_before_clean_exit
from dmon.health.failure.causes import CRASH_SIGNALS
from dmon.health.failure.evidence import ERRORS, FailureEvidence, with_role
from dmon.health.failure.from_text import since_last_restart
from dmon.health.failure.rank_map import RankMap
from dmon.health.failure.rank_output import output_findings
from dmon.model.reading.rank_process import RankProcess
from dmon.model.run_at import RunAt
from parsers.events import Error, Exit
from parsers.failures.finding import Finding
from parsers.failures.matching import signal_number
from parsers.failures.scan import scan_failures


def evidence_from_harness(at: RunAt) -> FailureEvidence:
    findings = [
        _signal_finding(f"The launcher got {note.signal}.", note.signal or "SIGTERM", note.line, path, time)
        for note, path, time in at.stop_signals()
    ]
    for rank in sorted(at.procs.keys() | at.exits.keys()):
        findings += _of_rank(at, rank)
    rank_map = RankMap([], [], {rank: at.host_of(rank) for rank in at.ranks}, at.world_size)
    return FailureEvidence(findings + outside_findings(at), rank_map, began=bool(at.attempt.tables))


def outside_findings(at: RunAt) -> list[Finding]:
    """What Slurm, the kernel or Kubernetes reported. The ranks' own errors come from their own files."""
    logs = [log for log in at.run.logs if log.spec.role == "evidence" and at.is_latest]
    return [
        replace(each, time=None, task=None)
        for log in logs
        for each in since_last_restart(log)
        if each.cause in ("time_limit", "preempted", "node_failure", "host_oom", "hardware")
        and not each.text.startswith("Traceback")
    ]


def has_crashed(record: Exit) -> bool:
    """This counts also after the rank has logged its end."""
    number = signal_number(record.signal) if record.signal else None
    return number in (*CRASH_SIGNALS, signal.SIGABRT) and not record.by_launcher


def _of_rank(at: RunAt, rank: int) -> list[Finding]:
    proc, end, record = at.procs.get(rank), at.ends.get(rank), at.exits.get(rank)
    status, by_launcher = end and end.status, record and record.by_launcher
    findings = []
    if proc and end:
        if status == "failed" and end.error:
            findings.append(_of_error(proc, end.error, end.line))
        elif status == "failed" and (printed := _printed_nan(proc)):
            findings += printed
        elif status == "failed" and not record:
            findings.append(_exit_finding(rank, end.exit_code, end.line, proc.path, proc.ended))
        elif caught := error_before_clean_exit(at, rank):
            findings.append(replace(caught, time=proc.ended))
        # A signal after another rank's failure was the launcher's, whose record may not be written yet.
        elif status == "stopped" and not by_launcher and proc.ended < at.first_failure_time:
            text = f"Rank {rank} got {end.signal}." if end.signal else f"Rank {rank} logged no reason."
            findings.append(_signal_finding(text, end.signal or 0, end.line, proc.path, proc.ended))
    if by_launcher or status == "stopped":
        findings.append(Finding("hint", "ended_by_launcher", 0, "", ""))
    elif record and (status in (None, "failed") or has_crashed(record)):
        findings += _of_exit(at, record, None if findings else proc)
    host = at.host_of(rank)
    return [
        replace(f, fatal=True)
        if f.relayed
        else replace(f, rank=None if f.role == "outside" else rank, host=host, fatal=True)
        for f in findings
    ]


def _printed_nan(proc: RankProcess) -> list[Finding]:
    """A script's own check of its loss prints a line, and calls `sys.exit(1)`."""
    return [replace(each, time=proc.ended) for each in output_findings(proc)[-1:] if each.cause == "nan_loss"]


def _of_error(proc: RankProcess, error: Error, line: int) -> Finding:
    summary = f"{error.type}: {error.message}".removesuffix(": ")
    text = error.traceback or summary
    # Some signatures match only in an exception's line, and a record may have no traceback.
    known = scan_failures(f"{text}\n\nRuntimeError: {summary}".encode(errors="replace"))
    known = [f for f in known if f.role in (*ERRORS, "outside") or f.cause == "ended_by_signal"]
    roots = [each for each in known if each.relayed] + [each for each in known if each.chained]
    unknown = Finding("own", "exception", 0, summary.split("\n")[0], text)
    found = next(iter(roots + [each for each in known if each.cause != "exception"]), unknown)
    # Point to the same traceback in the rank's output, which is where a user would look.
    printed = [each for each in output_findings(proc) if each.text.startswith("Traceback") and each.line > 0]
    file, line = (printed[-1].file, printed[-1].line) if printed else (proc.path, line)
    shown = found.summary.removeprefix("" if found is unknown else f"RuntimeError: {error.type}: ")
    last_line = printed[-1].chained.line if printed and printed[-1].chained else line
    chained = found.chained and replace(found.chained, line=last_line)
    text = found.text if roots else text
    return replace(found, summary=shown, text=text, file=file, line=line, time=proc.ended, chained=chained)


def _of_exit(at: RunAt, record: Exit, unexplained: RankProcess | None) -> list[Finding]:
    number = signal_number(record.signal) if record.signal else None
    if not (code := -number if number else record.exit_code) and not record.unexplained:
        return []
    time = at.exit_time(record)
    # Native code aborts with its reason on stderr, as NCCL's watchdog does.
    printed = output_findings(unexplained) if unexplained and number != signal.SIGKILL else []
    errors = [replace(each, time=time) for each in with_role(printed, *ERRORS) if each.fatal]
    return [*errors, _exit_finding(record.rank, code, record.line, at.attempt.exits[record.rank][1], time)]


def _signal_finding(text: str, name: str | int, line: int, path: str, time: float) -> Finding:
    code = -(signal_number(name) or 0)
    return Finding("outside", "interrupted", line, text, text, code=code, file=path, time=time)


def _exit_finding(rank: int, code: int | None, line: int, path: str, time: float) -> Finding:
    text = f"Rank {rank} ended with " + (f"signal {-code}." if code and code < 0 else f"exit code {code}.")
    text = f"Rank {rank} ended abruptly." if code is None else text
    return Finding("exit", "", line, text, text, code=code, file=path, time=time)
