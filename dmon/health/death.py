"""Says whether a run has died or was stopped, and why."""

from dmon.health.findings import Verdict
from dmon.model.cut import Cut


def judge_end(cut: Cut) -> Verdict | None:
    """None for a run that is alive, or that ended well."""
    ends = {rank: end for rank, life in cut.lives.items() if (end := life.end_by(cut.moment.time))}
    states: dict[int, str] = {rank: end.status for rank, end in ends.items()}
    for rank, record in cut.exits.items():
        if rank not in states and (record.exit_code or record.signal):
            states[rank] = "stopped" if record.by_launcher else "failed"
    if "failed" in states.values():
        return Verdict("failed", rank_states=states)
    return Verdict("stopped", rank_states=states) if "stopped" in states.values() else None
