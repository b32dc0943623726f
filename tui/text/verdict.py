"""A run's verdict as plain text: what `y` copies, and what stays on the terminal after `q`."""

from dmon.snapshot import Snapshot
from tui.text import summary
from tui.text.escapes import plain
from tui.text.tracebacks import evidence_lines


def verdict_lines(run: Snapshot, evidence_limit: int = 0) -> list[str]:
    """With that many lines of the first evidence at most."""
    lines = ["  ".join(summary.facts(run)), summary.verdict_of(run)[1], "  ".join(summary.readings(run))]
    if evidence_limit and run.diagnosis and run.diagnosis.evidence:
        lines += evidence_lines(run.diagnosis.evidence[0], evidence_limit)
    return [plain(line) for line in lines if line]
