"""Each rank's row: its latest readings and its GPU."""

from dmon.health.findings import Alert, Verdict
from dmon.model import pace
from dmon.model.reading.table import Derived, Metric
from dmon.model.run_at import RunAt
from dmon.snapshot.values import RankView
from parsers import names


def rank_views(at: RunAt, verdict: Verdict, alerts: list[Alert]) -> tuple[RankView, ...]:
    states = dict(verdict.rank_states)
    if verdict.state == "running":
        states.update(
            {
                a.rank: "slow"
                for a in alerts
                if a.kind == "straggler" and a.end_step is None and a.rank is not None
            }
        )
        states.update(dict.fromkeys(set(at.ranks) - at.procs.keys() if at.procs else (), "starting"))
    # A failed job's other ranks did not fail, whatever else became of them.
    rest = "stopped" if verdict.state == "failed" and states else verdict.state
    return tuple(_view(at, rank, states.get(rank, rest)) for rank in at.ranks)


def _view(at: RunAt, rank: int, state: str) -> RankView:
    recent, proc = at.recent(rank), at.procs.get(rank)
    gpu = track.view(at.moment.time) if (track := at.run.gpu_of(rank)) else None
    beat = proc.last_beat(at.moment.time) if proc and not proc.end_by(at.moment.time) else None
    step, loss, vram, ram = (
        recent[name][-1] if name in recent else None
        for name in (Derived.STEP, names.LOSS, names.VRAM_BYTES, names.RAM_BYTES)
    )
    return RankView(
        rank=rank,
        host=at.host_of(rank),
        state=state,
        step=None if step is None else int(step),
        loss=loss,
        tokens_per_s=pace.rank_rate(recent, pace.TOKENS),
        samples_per_s=pace.rank_rate(recent, pace.SAMPLES),
        vram_bytes=gpu.used_bytes if vram is None and gpu else vram,
        vram_total_bytes=(gpu.total_bytes if gpu else None) or at.run.facts.vram_total_bytes,
        ram_bytes=ram,
        data_share=_share(recent, names.DATA_S),
        wait_share=_share(recent, names.WAIT_S),
        gpu=gpu,
        pid=proc.start.pid if proc else None,
        phase=beat.phase if beat else None,
        stack=beat.stack if beat else None,
    )


def _share(recent: dict[Metric, list[float]], name: Metric) -> float | None:
    part, whole = recent.get(name), recent.get(names.STEP_S)
    if not part or not whole:
        return None
    count = min(len(part), len(whole))
    seconds = sum(whole[-count:])
    return min(sum(part[-count:]) / seconds, 1.0) if seconds > 0 else None
