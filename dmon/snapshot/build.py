"""Takes snapshots of a run. The live screen, a replay and every report go through here."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from dmon.health.alerts.collapse import HeadlineAlerts
from dmon.health.alerts.tracker import AlertTracker
from dmon.health.coverage import coverage
from dmon.health.endings import cause_of_end
from dmon.health.nan_origin import nan_origin, with_stop_alerts
from dmon.health.results import ENDED
from dmon.health.silence import step_age_s
from dmon.health.sound_checkpoint import last_sound_checkpoint
from dmon.health.verdict import judge
from dmon.model import curve, headline, mfu, pace
from dmon.model.attempt import Attempt
from dmon.model.curve import EMPTY_CURVE, Curve
from dmon.model.headline import MetricChoice
from dmon.model.memory_limit import DROPPED
from dmon.model.reading.gpu_track import unmatched
from dmon.model.reading.table import Derived, Metric
from dmon.model.run import Run
from dmon.model.run_at import RunAt
from dmon.model.timeline import LATEST, Moment, Timeline
from dmon.profile.build import as_requested
from dmon.profile.hotspot import hotspot
from dmon.profile.values import Profile, ProfileRequest
from dmon.settings.sources import RunSettings
from dmon.snapshot.events import diagnosed_end, run_events
from dmon.snapshot.joins import JobEvents, run_parts
from dmon.snapshot.printed_errors import abandoned_attempt
from dmon.snapshot.ranks import RankViews
from dmon.snapshot.values import CurveKey, RunEvent, Snapshot, TimelineSpan
from parsers import names

_PRINTED_TOTALS = ("tokens_seen", "consumed_tokens", "total_tokens", "num_input_tokens_seen", "time/token")
# More unreadable files than this are counted, not listed.
MAX_FILE_NOTICES = 5


class OpenRun:
    """A run that is being read, with the alerts and earlier failures that are kept between its snapshots."""

    def __init__(self, run: Run, hang_after: float | None = None, metric: MetricChoice | None = None) -> None:
        self.run, self.metric = run, metric
        self._hang_after = hang_after
        self._alerts = AlertTracker(run)
        self._headline_alerts = HeadlineAlerts()
        self._settings = RunSettings(run)
        self._jobs = JobEvents(run)
        self._ranks = RankViews()
        self._failures: dict[Attempt, RunEvent | None] = {}

    def snapshot(
        self,
        now: float,
        moment: Moment = LATEST,
        wanted: Iterable[CurveKey] = (),
        profile: ProfileRequest | None = None,
    ) -> Snapshot:
        # A log may hold any number at all, and arithmetic on those must stay quiet.
        with np.errstate(all="ignore"):
            at = RunAt(self.run, moment, now)
            curves = {(name, rank): _wanted_curve(at, name, rank) for name, rank in wanted}
            return self._snapshot(at, curves, as_requested(at, profile) if profile else None)

    def judge_alerts(self) -> None:
        """On all that has been read, before some of it is dropped."""
        with np.errstate(all="ignore"):
            self._alerts.update()

    def _snapshot(self, at: RunAt, curves: dict[CurveKey, Curve], profile: Profile | None) -> Snapshot:
        run, timeline = self.run, Timeline.of(self.run)
        main = headline.of_run(at, self.metric)
        alerts = with_stop_alerts(at, self._alerts.at(at))
        verdict = judge(at, alerts, self._hang_after)
        alerts = self._headline_alerts.applied_to(alerts, at, main, verdict.state in (*ENDED, "silent"))
        ranks = self._ranks.at(at, verdict, alerts, main.name if main else None)
        tokens = pace.throughput(at, pace.TOKENS)
        vram = at.curve(names.VRAM_BYTES)
        position = timeline.position_at(at.moment)
        # A job that hangs still spends wall time.
        until = at.now if verdict.state == "hung" else position
        events = [*self._earlier_failures(at), *run_events(at, timeline, verdict, alerts, self._jobs)]
        started = timeline.start if timeline.timed else None
        starts = [proc.start for proc in at.procs.values()]
        used = (run.gpu_of_process[proc] for proc in at.procs.values() if proc in run.gpu_of_process)
        others = unmatched(run.gpus, used)
        job = run.job_of(at.attempt)
        job_id = (starts[0].job_id if starts else None) or job.files.job_id or job.facts.job_id
        config, damaged = self._settings.at(at)
        return Snapshot(
            name=run.files.name,
            path=run.files.path,
            format=run.facts.format,
            state=verdict.state,
            remark=verdict.remark,
            concern=verdict.concern,
            job_id=None if job_id is None else str(job_id),
            argv=tuple(starts[0].argv) if starts and starts[0].argv else None,
            config=config,
            world_size=at.world_size,
            step=at.step,
            step_unit=run.facts.step_unit or "step",
            total_steps=at.total_steps,
            eta_s=pace.eta_s(at) if verdict.state == "running" and verdict.concern != "no_steps" else None,
            started=started,
            quiet_s=at.quiet_s,
            step_age_s=step_age_s(at),
            can_show=coverage(at),
            attempts=max(len(at.attempts), 1),
            steps_lost=sum(pace.steps_lost(at)),
            goodput=pace.goodput(at, started, until) if timeline.timed else None,
            progress=at.progress,
            loss=at.curve(names.LOSS),
            eval_loss=at.curve(at.eval_loss_name),
            headline=main,
            other_evaluation=headline.other_evaluation(at),
            tokens=tokens,
            throughput=tokens or pace.throughput(at, pace.SAMPLES) or pace.step_rate(at),
            mfu=mfu.of_run(at),
            memory=vram if len(vram) else at.curve(names.RAM_BYTES),
            memory_is_vram=len(vram) > 0,
            ranks=ranks,
            other_gpus=tuple(filter(None, (track.reading_at(at.moment.time) for track in others))),
            alerts=tuple(alerts),
            diagnosis=verdict.diagnosis,
            nan=nan_origin(at, alerts, verdict.diagnosis),
            checkpoint=last_sound_checkpoint(at, alerts, verdict.diagnosis),
            bad_lines=sum(log.parsed.damaged for log in run.all_logs if log.spec.role == "log"),
            notices=(*_notices(run), *damaged, *filter(None, [headline.notice(at, self.metric)])),
            span=TimelineSpan(timeline.timed, timeline.start, timeline.end, position),
            events=tuple(sorted(events, key=lambda event: event.position)),
            metric_names=at.metric_names,
            curves=curves,
            hotspot=hotspot(at),
            profile=profile,
            parts=run_parts(run.files),
            abandoned=abandoned_attempt(at),
        )

    def _earlier_failures(self, at: RunAt) -> list[RunEvent]:
        """Why each attempt before this one ended, as it stood just before the next began."""
        self._failures = {each: event for each, event in self._failures.items() if each in self.run.attempts}
        for attempt, following in pairwise(at.attempts):
            is_restart = attempt.procs and following.procs and not self._jobs.ends_a_job(attempt)
            if is_restart and attempt not in self._failures:
                then = RunAt(self.run, Moment(attempt.number, time=following.began), 0.0)
                found, ended = cause_of_end(then), min(then.first_failure_time, following.began - 1e-3)
                if found and found.planned:
                    ended = min(ended, max(then.procs[rank].ended for rank in then.ends))
                self._failures[attempt] = diagnosed_end(found, then.step, ended) if found else None
        return [event for attempt in at.attempts[:-1] if (event := self._failures.get(attempt))]


def _notices(run: Run) -> tuple[str, ...]:
    """Warnings about how the run's files were read."""
    texts = ((log, text) for log in run.all_logs for text in [log.problem, *log.parsed.notices])
    found = [f"{log.spec.path.name} {text}" for log, text in texts if text]
    if len(found) > MAX_FILE_NOTICES:
        found[MAX_FILE_NOTICES:] = [f"{len(found) - MAX_FILE_NOTICES:,} more files have problems."]
    found += run.files.notices
    dropped = {kind for source in run.sources for kind in source.dropped}
    if texts_of_dropped := [text for kind, text in DROPPED.items() if kind in dropped]:
        found.append(f"To save memory, {'; '.join(texts_of_dropped)}. dmon export has every reading.")
    return tuple(found)


def _wanted_curve(at: RunAt, name: Metric, rank: int | None) -> Curve:
    if name is Derived.TOKENS_SEEN:
        return _tokens_seen(at)
    return at.curve(name) if rank is None else at.rank_curve(rank, name)


def _tokens_seen(at: RunAt) -> Curve:
    own = at.curve(names.TOKENS)
    if len(own) and (groups := pace.batch_groups(at, own)):
        # A record stands for all the steps since the one before it.
        tokens = np.nan_to_num(own.mean) * groups * np.diff(own.step, prepend=0)
        return curve.single(own.step, own.time, np.cumsum(tokens))
    return next((each for name in _PRINTED_TOTALS if len(each := at.curve(name))), EMPTY_CURVE)
