"""Gathers the case of a job under the harness, whose records say how each rank ended."""

import contextlib
import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from dmon.follow import open_regular
from dmon.health.failure.evidence import FailureEvidence
from dmon.health.failure.from_text import since_fresh_start
from dmon.health.failure.rank_map import RankMap
from dmon.model.reading.rank_process import OUT_BYTES, RankProcess
from dmon.model.run_at import RunAt
from parsers.events import End, Exit, Signal
from parsers.failures.finding import Finding
from parsers.failures.matching import signal_number
from parsers.failures.scan import scan_failures

# A dying process says all that it has to say in its last so many bytes.
OUTPUT_TAIL_BYTES = 64 << 10
# A rank's output is counted in lines only up to this size.
MAX_COUNTED_BYTES = 64 << 20


def evidence_from_harness(at: RunAt, reached: str | None) -> FailureEvidence:
    clues = []
    for record, path, time in at.launcher_notes(Signal):
        number = signal_number(record.signal or "SIGTERM") or 0
        text = f"The launcher got {record.signal}."
        clues.append(
            Finding("outside", "interrupted", record.line, text, text, code=-number, time=time, file=path)
        )
    for rank in sorted(at.procs.keys() | at.exits.keys()):
        clues += _of_rank(at, rank)
    clues += outside_clues(at)
    hosts = {rank: at.host_of(rank) for rank in at.ranks}
    return FailureEvidence(
        clues, RankMap([], [], hosts, at.world_size), reached, began=bool(at.attempt.tables)
    )


def outside_clues(at: RunAt) -> list[Finding]:
    """What Slurm, the kernel or Kubernetes said. The ranks' own words come from their own files."""
    logs = [log for log in at.run.logs if log.spec.role == "evidence" and at.is_latest]
    return [
        replace(clue, time=None, task=None)
        for log in logs
        for clue in since_fresh_start(log)
        if clue.cause in ("time_limit", "preempted", "node_failure", "host_oom", "hardware")
        and not clue.text.startswith("Traceback")
    ]


def _of_rank(at: RunAt, rank: int) -> list[Finding]:
    proc, record = at.procs.get(rank), at.exits.get(rank)
    end = proc.end_by(at.moment.time) if proc else None
    clues: list[Finding] = []
    if proc and end and end.status == "failed" and end.error:
        clues.append(_of_error(proc, end))
    elif (
        proc
        and end
        and end.status == "stopped"
        and not (record and record.by_launcher)
        and not _follows_failure(at, proc, end)
    ):
        text = f"Rank {rank} got {end.signal or 'a signal to stop'}."
        number = signal_number(end.signal or 0) or 0
        clues.append(
            Finding(
                "outside",
                "interrupted",
                end.line,
                text,
                text,
                code=-number,
                file=proc.path,
                time=end.time + proc.clock_offset,
            )
        )
    elif proc and end and end.status == "failed" and not record:
        clues.append(_exit_clue(rank, end.exit_code, end.line, proc.path, end.time + proc.clock_offset))
    if (record and record.by_launcher) or (end and end.status == "stopped"):
        clues.append(Finding("hint", "ended_by_launcher", 0, "", ""))
    if record and not record.by_launcher and not (end and end.status != "failed"):
        clues += _of_exit(at, record, proc, explained=bool(clues))
    return [
        replace(clue, rank=None if clue.role == "outside" else rank, host=at.host_of(rank), fatal=True)
        for clue in clues
    ]


def _follows_failure(at: RunAt, proc: RankProcess, end: End) -> bool:
    """Then the signal was its launcher's, whose own record may not have been written yet."""
    return at.first_failure_time <= end.time + proc.clock_offset


def _of_error(proc: RankProcess, end: End) -> Finding:
    assert end.error
    summary = f"{end.error.type}: {end.error.message}".removesuffix(": ")
    text = end.error.traceback or summary
    clues = scan_failures(f"{text}\nRuntimeError: {summary}".encode(errors="replace"))
    telling = (
        c for c in clues if c.role in ("own", "victim", "waiting", "outside") or c.cause == "ended_by_signal"
    )
    clue = next((c for c in telling if c.cause != "exception"), Finding("own", "exception", 0, summary, text))
    shown = (
        summary.split("\n")[0]
        if clue.cause == "exception"
        else clue.summary.removeprefix(f"RuntimeError: {end.error.type}: ")
    )
    # The same traceback in the rank's output is where a person would look.
    printed = next(
        (each for each in reversed(_output_tail_clues(proc)) if each.text.startswith("Traceback")), None
    )
    file, line = (printed.file, printed.line) if printed and printed.line > 0 else (proc.path, end.line)
    return replace(clue, summary=shown, text=text, file=file, line=line, time=end.time + proc.clock_offset)


def _of_exit(at: RunAt, record: Exit, proc: RankProcess | None, explained: bool) -> list[Finding]:
    number = signal_number(record.signal) if record.signal else None
    code, time = (
        -number if number else record.exit_code,
        record.time + at.run.clocks.offset(at.host_of(record.rank)),
    )
    if not code:
        return []
    clue = _exit_clue(record.rank, code, record.line, at.attempt.exits[record.rank][1], time)
    if explained or proc is None or number == 9:
        return [clue]
    # Native code aborts with its reason on stderr, as NCCL's watchdog does.
    words = [
        each for each in _output_tail_clues(proc) if each.role in ("own", "victim", "waiting") and each.fatal
    ]
    return [*(replace(each, time=time) for each in words), clue]


def _exit_clue(rank: int, code: int | None, line: int, path: str, time: float) -> Finding:
    text = f"Rank {rank} ended with " + (f"signal {-code}." if code and code < 0 else f"exit code {code}.")
    return Finding("exit", "", line, text, text, code=code, file=path, time=time)


def _output_tail_clues(proc: RankProcess) -> list[Finding]:
    """The clues at the end of a rank's output in this attempt."""
    path = Path(proc.path).with_suffix(".out")
    with contextlib.suppress(OSError):
        lengths = proc.beats.data[OUT_BYTES, -3:].tolist()
        # The last heartbeats may already have counted the error's first lines.
        start = int(lengths[0]) if len(lengths) == 3 and lengths[0] >= 0 else 0
        return _clues_between(
            path, start, path.stat().st_size if proc.is_last else start + OUTPUT_TAIL_BYTES // 8
        )
    return []


@lru_cache(maxsize=4096)
def _clues_between(path: Path, start: int, end: int) -> list[Finding]:
    start = max(min(start, end), end - OUTPUT_TAIL_BYTES)
    with os.fdopen(open_regular(path), "rb") as file:
        counted = start <= MAX_COUNTED_BYTES
        lines = file.read(start).count(b"\n") if counted else 0
        clues = scan_failures(os.pread(file.fileno(), end - start, start), lines + 1)
    return [replace(clue, file=str(path), line=clue.line if counted else 0) for clue in clues]
