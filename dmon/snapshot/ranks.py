"""Each rank's row: its latest readings and its GPU."""

from dmon.health import stacks
from dmon.health.results import Alert, Verdict
from dmon.model import pace
from dmon.model.reading.memory import MemorySplit, record_of_error
from dmon.model.reading.rank_process import LastBeat, RankProcess
from dmon.model.reading.table import Derived, Metric
from dmon.model.run_at import RunAt
from dmon.snapshot.values import RankView
from parsers import names
from parsers.failures.oom_message import read_oom_message


class RankViews:
    """The rows of one run. They are kept while it stands still, since a key also asks for a snapshot."""

    def __init__(self) -> None:
        self._made_from: object = None
        self._views: tuple[RankView, ...] = ()

    def at(
        self, at: RunAt, verdict: Verdict, alerts: list[Alert], headline: str | None
    ) -> tuple[RankView, ...]:
        states = dict(verdict.rank_states)
        if verdict.state == "running":
            slow = (alert.rank for alert in alerts if alert.kind == "straggler" and alert.end_step is None)
            states.update({rank: "slow" for rank in slow if rank is not None})
            states.update(dict.fromkeys(set(at.ranks) - at.procs.keys() if at.procs else (), "starting"))
        # A failed job's other ranks did not fail, whatever else became of them.
        rest = "stopped" if verdict.state == "failed" and states else verdict.state
        if (made_from := (at.run.version, at.moment, states, rest, headline)) != self._made_from:
            # Not the wall clock: a run that has ended keeps its last readings.
            newest = min(at.moment.time, at.run.last_time)
            views = (_view(at, rank, states.get(rank, rest), newest, headline) for rank in at.ranks)
            self._made_from, self._views = made_from, tuple(views)
        return self._views


def _view(at: RunAt, rank: int, state: str, newest: float, headline: str | None) -> RankView:
    recent, proc = at.recent(rank), at.procs.get(rank)
    track = at.run.gpu_of_process.get(proc) if proc else None
    # By then a reading was due, in a log that leaves most of them out.
    due = min(newest, proc.ended) - (proc.start.gpu_every_s or 0.0) if proc else newest
    gpu = track.current_reading(at.moment.time, due) if track else None
    beat = proc.last_beat(at.moment.time) if proc and rank not in at.ends else None
    last = {name: values[-1] for name, values in recent.items()}
    return RankView(
        rank=rank,
        host=at.host_of(rank),
        state=state,
        step=int(last[Derived.STEP]) if last else None,
        loss=last.get(names.LOSS),
        headline=last.get(headline) if headline else None,
        tokens_per_s=pace.rank_rate(recent, pace.TOKENS),
        samples_per_s=pace.rank_rate(recent, pace.SAMPLES),
        logged_vram_bytes=last.get(names.VRAM_BYTES),
        vram_total_bytes=(gpu and gpu.total_bytes) or (proc and proc.info.gpu_total_bytes) or None,
        ram_bytes=last.get(names.RAM_BYTES),
        data_share=_share(recent, names.DATA_S),
        wait_share=_share(recent, names.WAIT_S),
        gpu=gpu,
        pid=proc.start.pid if proc else None,
        phase=beat.phase if beat else None,
        stack=beat.stack if beat else None,
        gpu_activity=_gpu_activity(beat) if beat else None,
        memory=_memory(at, proc) if proc and proc.memory else None,
    )


def _memory(at: RunAt, proc: RankProcess) -> MemorySplit | None:
    """An error that the script has caught is not shown."""
    end = at.ends.get(proc.rank)
    message = read_oom_message(end.error.traceback) if end and end.error else None
    if message and (record := record_of_error(proc.memory, message)):
        return MemorySplit.of_record(record)
    done = [each for each in proc.memory if not each.error and each.step <= (at.step or 0)]
    return MemorySplit.of_record(done[-1]) if done else None


def _gpu_activity(beat: LastBeat) -> str | None:
    if beat.gpu_state == "waiting":
        where = stacks.code_location(beat.wait_stack)
        return "GPU waits for a collective" + (f" launched {where}" if where else "")
    return "GPU is busy with earlier work" if beat.gpu_state == "busy" else None


def _share(recent: dict[Metric, list[float]], name: Metric) -> float | None:
    part, whole = recent.get(name), recent.get(names.STEP_S)
    if not part or not whole:
        return None
    count = min(len(part), len(whole))
    seconds = sum(whole[-count:])
    return min(sum(part[-count:]) / seconds, 1.0) if seconds > 0 else None
