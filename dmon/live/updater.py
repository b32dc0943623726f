"""Reads the runs that the screen shows, a slice of time at a time, and makes the screen's updates."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from dmon import catalog
from dmon.catalog import Query
from dmon.catalog.live_runs import LiveRuns
from dmon.leaderboard import Result, rank
from dmon.live.local_gpus import LocalGpus
from dmon.live.memory_ceiling import MemoryCeiling
from dmon.live.playback import Playback
from dmon.live.preview import preview
from dmon.live.run_list import RunList
from dmon.live.selection import Selection
from dmon.live.values import ReplayOptions, Update, ViewRequest
from dmon.model.timeline import LATEST, Timeline
from dmon.output.files import output_files_at
from dmon.snapshot import MetricChoice, RunEvent
from dmon.snapshot.build import OpenRun
from dmon.snapshot.slurm_state import with_slurm_state

# With nothing new, only the lengths of silences change. They are redrawn at this share of a core at most.
IDLE_SHARE, IDLE_TICK_S = 0.002, 3.0
# A load is cut into slices, between which the screen gets its progress and its requests are handled.
LOAD_SLICE_S, FIRST_SLICE_S = 0.2, 0.01
# The first frame waits this long at most for a large folder's runs to be joined.
FIRST_JOIN_S = 0.5
# A run that falls behind its files while it is shown says so after this long.
BEHIND_S = 1.5


class UpdaterState(Enum):
    """What the updater is doing. See `Updater` for the transitions."""

    WAITING = auto()
    LOADING = auto()
    LIVE = auto()
    REPLAYING = auto()


class Updater:
    """Only the monitor's thread calls it.

    It is WAITING until a run appears, LOADING while it first reads that run, and then LIVE, or REPLAYING for
    `dmon replay`. A playback key leads from LIVE to REPLAYING, and rejoining or playing to the end leads
    back. A change to another run leads to LOADING again.
    """

    def __init__(self, query: Query, replay: ReplayOptions | None = None) -> None:
        self.runs = LiveRuns(query, FIRST_JOIN_S)
        self.selection = Selection(self.runs, fixed=replay is not None)
        self._replay, self.request = replay, ViewRequest()
        self.playback: Playback | None = None
        # Any thread sets this when a folder has changed.
        self.is_woken = False
        self._is_array = False
        self._local_gpus, self._ceiling = LocalGpus(), MemoryCeiling()
        # Busy, it has more to read at once.
        self.latest, self.is_busy = Update(), True
        self._loaded: OpenRun | None = None
        self._run_list = RunList(self.runs)
        self._all_events: tuple[OpenRun | None, int, tuple[RunEvent, ...]] = (None, 0, ())
        self._ticked = self._caught_up_at = time.monotonic()
        self._redraw_due = -math.inf

    @property
    def state(self) -> UpdaterState:
        if self.selection.opened is None:
            return UpdaterState.WAITING
        if self.selection.opened is not self._loaded:
            return UpdaterState.LOADING
        return UpdaterState.REPLAYING if self.playback else UpdaterState.LIVE

    def choose_metric(self, choice: MetricChoice | None) -> None:
        self.runs.choose_metric(choice)
        self._run_list = RunList(self.runs)

    def control_playback(self, move: Callable[[Playback, Timeline], Playback | None]) -> None:
        if (opened := self.selection.opened) and opened is self._loaded:
            timeline = Timeline.of(opened.run)
            before = self.playback or Playback.of(timeline, timeline.end, playing=False)
            self.playback = move(before, timeline)
            if self._replay and self.playback is None:
                self.playback = Playback(timeline.end, before.speed, playing=False)
            self._ticked = time.monotonic()

    def tick(self, asked: bool = True) -> Update | None:
        """Reads for a slice of time. None if the screen already shows all that there is."""
        now, was_busy, self.is_busy = time.time(), self.is_busy, False
        if relisted := self.runs.relist(self.is_woken):
            self.is_woken = False
            self._is_array = catalog.names_array(self.runs.query, self.runs.found.runs)
        before = self.selection.opened
        self.is_busy |= self.selection.refresh(relisted, self.latest.run)
        if (opened := self.selection.opened) is None:
            share = undecided.share_read if (undecided := self.selection.undecided) else None
            update = Update(message=self._waiting_message(), loading=share)
        elif (is_new := self.state is UpdaterState.LOADING) and (
            loading := self._load(opened, now, opened is not before)
        ):
            update = loading
        else:
            # A large job's first snapshot does not wait for its second round.
            is_ready = is_new and opened.run.poller.has_rounds
            changed = (is_ready or self._refresh(opened, now)) | self._play(opened)
            is_due = asked or changed or was_busy or self.is_busy or time.monotonic() >= self._redraw_due
            # In the midst of a round, some ranks have been read further than others.
            is_whole = not opened.run.poller.is_mid_round or self.playback
            update = self._update(opened, now) if is_due and is_whole else self.latest
            update = _with_newest_step(self._with_progress(update, opened), opened)
            if update is self.latest:
                return None
        self.latest = replace(update, is_array=self._is_array)
        return self.latest

    def _waiting_message(self) -> str:
        query = self.runs.query
        if self.is_busy:
            return f"Reading {query.where} ..."
        if query.job and (job := query.slurm.job(query.job)):
            return job.summary + (" Waiting for its log." if job.active else " It printed no training lines.")
        if not query.paths:
            return f"Slurm does not answer for job {query.job}. Waiting for its log to appear here."
        found = self.runs.found
        if not any(map(os.path.exists, query.paths)):
            return " ".join([f"Waiting for {query.where} to appear.", *found.notices[:1]])
        why = next(iter(self.runs.problems), catalog.nothing_found(query, found) if found.files_seen else "")
        return f"Waiting for a run in {query.where}. {why}".rstrip()

    def _load(self, opened: OpenRun, now: float, fresh: bool) -> Update | None:
        """What to show while a run's history is first read; None once it is in."""
        run, self.is_busy = opened.run, True
        if fresh:
            self.playback = None
        if not fresh or not (run.caught_up or any(log.reader.offset for log in run.logs)):
            run.refresh(now, FIRST_SLICE_S if fresh else LOAD_SLICE_S)
            self._ceiling.apply(self.runs.open_runs)
        if run.caught_up:
            self._loaded, self._caught_up_at = opened, time.monotonic()
            if self._replay:
                self._begin_replay(Timeline.of(run), self._replay)
            return None
        shown = self.latest.run
        if fresh:
            shown = None if self._replay else preview(run.files, self.runs.query)
        return Update(shown, f"Reading {run.files.name} ...", run.share_read)

    def _begin_replay(self, timeline: Timeline, replay: ReplayOptions) -> None:
        # By default from the first step, since a start-up can be minutes of nothing to see.
        position, playing = timeline.position_of(replay.at_step or 0), replay.at_step is None
        position = position if playing else timeline.stepped(position, 0)
        self.playback = Playback.of(timeline, position, playing, replay.speed)
        self._ticked = time.monotonic()

    def _refresh(self, opened: OpenRun, now: float) -> bool:
        changed = False
        for each in [opened, *self.selection.overlaid]:
            changed |= each.run.refresh(now, LOAD_SLICE_S)
            self._ceiling.apply(self.runs.open_runs)
            self.is_busy |= not each.run.caught_up
        return changed

    def _with_progress(self, update: Update, opened: OpenRun) -> Update:
        """For a long read after the first: of an overlaid run, or of a file that grew or was replaced."""
        runs = (each.run for each in [opened, *self.selection.overlaid])
        if (behind := next((run for run in runs if self.is_busy and run.is_behind), None)) is None:
            self._caught_up_at = time.monotonic()
        elif time.monotonic() > self._caught_up_at + BEHIND_S:
            return replace(update, message=f"Reading {behind.files.name}: {behind.share_read:.0%}.")
        return update

    def _play(self, opened: OpenRun) -> bool:
        seconds, self._ticked = time.monotonic() - self._ticked, time.monotonic()
        if not (before := self.playback) or not before.playing:
            return False
        self.playback = before.after(seconds, Timeline.of(opened.run))
        if not self.playback.playing and not self._replay:
            self.playback = None
        return True

    def _update(self, opened: OpenRun, now: float) -> Update:
        began, request = time.thread_time(), self.request
        moment = Timeline.of(opened.run).moment(self.playback.position) if self.playback else LATEST
        # The end of a replay is the run as it stood at its last record, however long ago that was.
        at = max(opened.run.last_write, 0) if self._replay else now
        run = opened.snapshot(at, moment, request.curves, request.profile)
        if moment == LATEST or self._all_events[:2] != (opened, opened.run.version):
            whole = run if moment == LATEST else opened.snapshot(at)
            self._all_events = (opened, opened.run.version, whole.events)
        loaded = [each for each in self.selection.overlaid if not each.run.is_behind]
        overlay = tuple(each.snapshot(now, LATEST, request.curves) for each in loaded)
        listing, unlisted = self._run_list.refresh(run, now, LOAD_SLICE_S) if request.listing else ((), 0)
        self.is_busy |= unlisted > 0
        has_other_runs = self.selection.has_other_runs()
        listed = self._run_list.open_paths if request.listing else set()
        self.runs.keep_only(self.selection.paths | listed)
        idle_s = max(IDLE_TICK_S, (time.thread_time() - began) / IDLE_SHARE)
        self._redraw_due = time.monotonic() + idle_s
        outputs = output_files_at(opened.run, moment) if request.output else ()
        job = None
        if moment == LATEST and not self._replay:
            query, files = self.runs.query, opened.run.files
            job = query.job_behind(files, catalog.job_of(query, files) or run.job_id, opened.run.last_write)
            run = self._local_gpus.add_to(with_slurm_state(run, job, opened.run))
        notice, events = self.selection.notice, self._all_events[2]
        update = Update(run, notice, None, self.playback, overlay, listing, unlisted, outputs, events, job)
        board = rank([Result.of(each) for each in (run, *overlay)]) if overlay else None
        is_in_rounds = opened.run.poller.has_rounds and run.state == "running" and not self.playback
        all_read_at = next(map(int, run.loss.step[-1:]), run.step) if is_in_rounds else None
        return replace(update, overlay_board=board, has_other_runs=has_other_runs, all_read_at=all_read_at)


def _with_newest_step(update: Update, opened: OpenRun) -> Update:
    """Between two rounds, only the step moves on."""
    run, sampled = update.run, opened.run.poller.sampled
    if not run or run.step is None or update.all_read_at is None or (sampled.step or 0) <= run.step:
        return update
    age_s = max(time.time() - sampled.step_came, 0.0)
    return replace(update, run=replace(run, step=sampled.step, step_age_s=age_s))
