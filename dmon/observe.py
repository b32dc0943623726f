"""Takes snapshots of a run. The live screen, a replay and every report go through here."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dmon.health.alerts import Alerts
from dmon.health.death import cause_of_end
from dmon.health.findings import Verdict
from dmon.health.verdict import judge
from dmon.model import curve, pace
from dmon.model.attempt import Attempt
from dmon.model.curve import Curve
from dmon.model.cut import Cut
from dmon.model.marks import marks
from dmon.model.ranks import rank_views
from dmon.model.run import Run
from dmon.model.timeline import LATEST, Moment, Timeline
from dmon.reading.table import ANY_READING
from dmon.snapshot import Mark, Snapshot, Span
from parsers import names

# The name under which a view asks for the job's tokens so far at each step.
TOKENS_SEEN = "\0tokens_seen"
_PRINTED_TOTALS = ("tokens_seen", "consumed_tokens", "total_tokens", "num_input_tokens_seen", "time/token")
# More unreadable files than this are counted, not listed.
MAX_FILE_NOTICES = 5


class Observer:
    def __init__(self, run: Run, hang_after: float | None = None) -> None:
        self.run = run
        self._hang_after = hang_after
        self._alerts = Alerts(run)
        self._deaths: dict[Attempt, Mark | None] = {}

    def snapshot(
        self, now: float, moment: Moment = LATEST, wanted: Iterable[tuple[str, int | None]] = ()
    ) -> Snapshot:
        # A log may hold any number at all, and arithmetic on those must stay quiet.
        with np.errstate(all="ignore"):
            cut = Cut(self.run, moment, now)
            curves = {(name, rank): _wanted_curve(cut, name, rank) for name, rank in wanted}
            return replace(self._snapshot(cut), curves=curves)

    def _snapshot(self, cut: Cut) -> Snapshot:
        run, timeline = self.run, Timeline.of(self.run)
        alerts = self._alerts.at(cut)
        verdict = judge(cut, alerts, self._hang_after)
        ranks = rank_views(cut, verdict, alerts)
        tokens = pace.throughput(cut, pace.TOKENS)
        vram = cut.curve(names.VRAM_BYTES)
        position, lost = _position(timeline, cut.moment), pace.steps_lost(cut)
        started = run.facts.started or (timeline.start if timeline.timed else None)
        starts = [life.start for life in cut.lives.values()]
        used = {run.gpu_of(rank) for rank in cut.ranks} if run.gpus else set()
        others = (
            track.view(cut.moment.time) for track in run.gpus if track not in used and track.rank is None
        )
        job_id = (starts[0].job_id if starts else None) or run.files.job_id or run.facts.job_id
        return Snapshot(
            name=run.files.name,
            path=run.files.path,
            format=run.facts.format,
            state=verdict.state,
            remark=verdict.remark,
            job_id=None if job_id is None else str(job_id),
            argv=tuple(starts[0].argv) if starts and starts[0].argv else None,
            world_size=cut.world_size,
            step=cut.step,
            step_unit=run.facts.step_unit or "step",
            total_steps=cut.total_steps,
            eta_s=pace.eta_s(cut) if verdict.state == "running" else None,
            started=started,
            quiet_s=cut.quiet_s,
            attempts=max(len(cut.attempts), 1),
            steps_lost=sum(lost),
            goodput=pace.goodput(cut, started, _wall_end(cut, verdict, position)) if timeline.timed else None,
            progress=cut.curve(ANY_READING),
            loss=cut.curve(names.LOSS),
            eval_loss=cut.curve(names.EVAL_LOSS),
            tokens=tokens,
            throughput=tokens or pace.throughput(cut, pace.SAMPLES) or pace.step_rate(cut),
            memory=vram if len(vram) else cut.curve(names.RAM_BYTES),
            memory_is_vram=len(vram) > 0,
            ranks=ranks,
            other_gpus=tuple(filter(None, others)),
            alerts=tuple(alerts),
            diagnosis=verdict.diagnosis,
            bad_lines=sum(history.damaged for history in run.histories),
            notices=notices(run),
            span=Span(timeline.timed, timeline.start, timeline.end, position),
            marks=marks(cut, timeline, position, verdict, alerts, lost, self._earlier_deaths(cut)),
            metric_names=tuple(
                dict.fromkeys(name for attempt in cut.attempts for name in attempt.names if name[:1] != "\0")
            ),
        )

    def _earlier_deaths(self, cut: Cut) -> list[Mark]:
        """Why each attempt before this one ended, as it stood just before the next began."""
        for attempt, following in pairwise(cut.attempts):
            if attempt not in self._deaths and attempt.lives and following.lives:
                began = min(life.began for life in following.lives.values())
                then = Cut(self.run, Moment(attempt.number, time=began), 0.0)
                found, at = cause_of_end(then), min(then.first_failure_time, began - 1e-3)
                self._deaths[attempt] = Mark("failure", then.step, at, found.message) if found else None
        self._deaths = {
            attempt: mark for attempt, mark in self._deaths.items() if attempt in self.run.attempts
        }
        return [mark for attempt in cut.attempts[:-1] if (mark := self._deaths.get(attempt))]


def notices(run: Run) -> tuple[str, ...]:
    """What the person should know about how the run's files were read."""
    found = [
        f"{source.spec.path.name} {text}" if text[:1].islower() else f"{source.spec.path.name}: {text}"
        for source in run.sources
        for text in filter(None, [source.problem, *source.history.notices])
    ]
    if len(found) > MAX_FILE_NOTICES:
        found[MAX_FILE_NOTICES:] = [f"{len(found) - MAX_FILE_NOTICES:,} more files have such trouble."]
    if run.reduced:
        found.append(
            "To save memory, old steps keep only the ranks' minimum, mean and maximum. dmon export has all."
        )
    return tuple(found)


def _position(timeline: Timeline, moment: Moment) -> float:
    if moment == LATEST:
        return timeline.end
    return moment.time if timeline.timed else timeline.position_of(moment.step, moment.attempt)


def _wall_end(cut: Cut, verdict: Verdict, position: float) -> float | None:
    """A job that hangs still spends wall time."""
    return cut.now if verdict.state == "hung" else position


def _wanted_curve(cut: Cut, name: str, rank: int | None) -> Curve:
    if name == TOKENS_SEEN:
        return _tokens_seen(cut)
    return cut.curve(name) if rank is None else cut.rank_curve(rank, name)


def _tokens_seen(cut: Cut) -> Curve:
    own = cut.curve(names.TOKENS)
    if len(own) and (groups := pace.batch_groups(cut, own)):
        # A record stands for all the steps since the one before it.
        tokens = np.nan_to_num(own.mean) * groups * np.diff(own.step, prepend=0)
        return curve.single(own.step, own.time, np.cumsum(tokens))
    return next((each for name in _PRINTED_TOTALS if len(each := cut.curve(name))), curve.EMPTY)
