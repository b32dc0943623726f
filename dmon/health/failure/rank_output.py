"""Reads the errors at the end of a rank's captured output, in a run under the harness."""

import contextlib
import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from dmon.follow import open_regular, read_at
from dmon.model.reading.rank_process import OUT_BYTES, RankProcess
from parsers.failures.finding import Finding
from parsers.failures.scan import scan_failures

# A failing process's error is within this many bytes of the end of its output.
OUTPUT_TAIL_BYTES = 64 << 10
# A rank's output is counted in lines only up to this size.
MAX_COUNTED_BYTES = 64 << 20


def output_path(proc: RankProcess) -> Path:
    return Path(proc.path).with_suffix(".out")


def output_findings(proc: RankProcess) -> list[Finding]:
    """The findings at the end of a rank's output in this attempt."""
    path = output_path(proc)
    with contextlib.suppress(OSError):
        lengths = proc.beats.data[OUT_BYTES, -3:].tolist()
        # The last heartbeats may already have counted the error's first lines.
        start = int(lengths[0]) if len(lengths) == 3 and lengths[0] >= 0 else 0
        end = path.stat().st_size if proc.is_last else start + OUTPUT_TAIL_BYTES // 8
        return findings_between(path, start, end)
    return []


def bytes_between(path: Path, start: int, end: int) -> bytes:
    """At most the last OUTPUT_TAIL_BYTES of them."""
    start = max(min(start, end), end - OUTPUT_TAIL_BYTES)
    return read_at(path, start, end - start)


@lru_cache(maxsize=4096)
def findings_between(path: Path, start: int, end: int) -> list[Finding]:
    start = max(min(start, end), end - OUTPUT_TAIL_BYTES)
    with os.fdopen(open_regular(path), "rb") as file:
        counted = start <= MAX_COUNTED_BYTES
        lines = file.read(start).count(b"\n") if counted else 0
        findings = scan_failures(os.pread(file.fileno(), end - start, start), lines + 1)
    return [replace(each, file=str(path), line=each.line if counted else 0) for each in findings]
