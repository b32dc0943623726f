"""Each rank's row: its latest readings and its GPU."""

from dmon.health.findings import Alert, Verdict
from dmon.model import pace
from dmon.model.cut import RECENT_STEP, Cut
from dmon.snapshot import RankView
from parsers import names


def rank_views(cut: Cut, verdict: Verdict, alerts: list[Alert]) -> tuple[RankView, ...]:
    states = dict(verdict.rank_states)
    if verdict.state == "running":
        states.update(
            {
                a.rank: "slow"
                for a in alerts
                if a.kind == "straggler" and a.end_step is None and a.rank is not None
            }
        )
        states.update(dict.fromkeys(set(cut.ranks) - cut.lives.keys() if cut.lives else (), "starting"))
    # A failed job's other ranks did not fail, whatever else became of them.
    rest = "stopped" if verdict.state == "failed" and states else verdict.state
    return tuple(_view(cut, rank, states.get(rank, rest)) for rank in cut.ranks)


def _view(cut: Cut, rank: int, state: str) -> RankView:
    recent, life = cut.recent(rank), cut.lives.get(rank)
    gpu = track.view(cut.moment.time) if (track := cut.run.gpu_of(rank)) else None
    beat = life.last_beat(cut.moment.time) if life and not life.end_by(cut.moment.time) else None
    step, loss, vram, ram = (
        recent[name][-1] if name in recent else None
        for name in (RECENT_STEP, names.LOSS, names.VRAM_BYTES, names.RAM_BYTES)
    )
    return RankView(
        rank=rank,
        host=cut.host_of(rank),
        state=state,
        step=None if step is None else int(step),
        loss=loss,
        tokens_per_s=pace.rank_rate(recent, pace.TOKENS),
        samples_per_s=pace.rank_rate(recent, pace.SAMPLES),
        vram_bytes=gpu.used_bytes if vram is None and gpu else vram,
        vram_total_bytes=(gpu.total_bytes if gpu else None) or cut.run.facts.vram_total_bytes,
        ram_bytes=ram,
        data_share=_share(recent, names.DATA_S),
        wait_share=_share(recent, names.WAIT_S),
        gpu=gpu,
        pid=life.start.pid if life else None,
        phase=beat.phase if beat else None,
        stack=beat.stack if beat else None,
    )


def _share(recent: dict[str, list[float]], name: str) -> float | None:
    part, whole = recent.get(name), recent.get(names.STEP_S)
    if not part or not whole:
        return None
    count = min(len(part), len(whole))
    seconds = sum(whole[-count:])
    return min(sum(part[-count:]) / seconds, 1.0) if seconds > 0 else None
