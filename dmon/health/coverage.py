"""Which kinds of trouble a run's logs can show, so that the lack of an alert is not taken for health."""

from dmon.health.alerts import speed
from dmon.model.run_at import RunAt
from parsers import names


def coverage(at: RunAt) -> dict[str, bool]:
    attempt, is_alone = at.attempt, at.world_size == 1
    has_heartbeats = any(len(proc.beats) for proc in at.procs.values())
    shows = {
        "crashes": bool(at.procs) or at.run.facts.format != "tensorboard",
        "hangs": has_heartbeats,
        "NaN": any(attempt.tables_by_rank(name) for name in (names.LOSS, names.GRAD_NORM)),
        "slowdowns": len(speed.speed_of(at.run, attempt, at.step or 0)) > 0,
        "slow ranks": any(len(attempt.tables_by_rank(name)) > 1 for name in (names.WAIT_S, names.DATA_S)),
        "GPU throttling": bool(at.run.gpus),
        "silence": True,
    }
    # A job on CPUs has no GPU to read, and heartbeats tell more than silence does.
    is_on_cpus = bool(attempt.tables_by_rank(names.RAM_BYTES)) and not attempt.tables_by_rank(
        names.VRAM_BYTES
    )
    needless = {"slow ranks": is_alone, "GPU throttling": is_on_cpus, "silence": has_heartbeats}
    return {kind: can for kind, can in shows.items() if not needless.get(kind)}
