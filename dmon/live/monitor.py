"""The thread behind the screen: it reads the runs, takes snapshots and posts them."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING

from dmon import catalog, words
from dmon.catalog import Query
from dmon.catalog.live_runs import LiveRuns
from dmon.errors import InputError
from dmon.leaderboard import Leaderboard, Result, rank
from dmon.live.file_events import FileEvents
from dmon.live.local_gpus import LocalGpus
from dmon.live.playback import Playback
from dmon.live.preview import preview
from dmon.live.run_list import RunList
from dmon.live.selection import Selection
from dmon.model.timeline import LATEST, Timeline
from dmon.output.files import OutputFile, output_files_at
from dmon.profile.values import ProfileRequest
from dmon.slurm.jobs import SlurmJob
from dmon.snapshot import CurveKey, MetricChoice, RunEvent, Snapshot
from dmon.snapshot.build import OpenRun
from dmon.snapshot.slurm_state import with_slurm_state

if TYPE_CHECKING:
    from dmon.stacks.values import StackReport

# As seldom as still puts a new step on the screen within a second. A replay moves more smoothly.
LIVE_TICK_S, PLAYING_TICK_S = 0.7, 0.2
# Ticks begin this many times their cost apart, up to a limit that keeps a large job's screen fresh.
TICK_COSTS, LONGEST_TICK_S = 6, 1.2
# With nothing new, only the lengths of silences change. They are redrawn at this share of a core at most.
IDLE_SHARE, IDLE_TICK_S = 0.002, 3.0
# A load is cut into slices, between which the screen gets its progress and its requests are handled.
LOAD_SLICE_S, FIRST_SLICE_S = 0.2, 0.01
# This thread sleeps, and so frees the GIL, while the screen draws a run's first frame or answers a key.
FIRST_FRAME_S, KEY_FRAME_S = 0.3, 0.1
# The first frame waits this long at most for a large folder's runs to be joined.
FIRST_JOIN_S = 0.5
# A round of reading that lasts this long is waiting for a file server.
STUCK_S = 10.0


@dataclass(frozen=True)
class ViewRequest:
    """What the screen shows, beyond the run's snapshot."""

    curves: tuple[CurveKey, ...] = ()
    output: bool = False
    listing: bool = False
    profile: ProfileRequest | None = None


@dataclass(frozen=True)
class ReplayOptions:
    """How a replay begins: its speed, and the step at which it is paused."""

    speed: float | None = None
    at_step: int | None = None


@dataclass(frozen=True)
class Update:
    """All that the monitor posts to the screen after one tick."""

    run: Snapshot | None = None
    # Why there is no run, or something to say about the set of runs.
    message: str | None = None
    # The share that has been read, while `run` is only a preview.
    loading: float | None = None
    playback: Playback | None = None
    overlay: tuple[Snapshot, ...] = ()
    listing: tuple[Result, ...] = ()
    # How many candidates the listing has still to read.
    unlisted: int = 0
    outputs: tuple[OutputFile, ...] = ()
    # The whole run's, also those that a replay has not reached.
    all_events: tuple[RunEvent, ...] = ()
    job: SlurmJob | None = None
    # `--job` has turned out to name several tasks, of which `run` is only one.
    is_array: bool = False
    # Of `run` and `overlay`, in that order. None where nothing is overlaid.
    overlay_board: Leaderboard | None = None
    has_other_runs: bool = False


class MonitorState(Enum):
    """What the monitor is doing. See `Monitor` for the transitions."""

    WAITING = auto()
    LOADING = auto()
    LIVE = auto()
    REPLAYING = auto()


class Monitor:
    """Polls the runs on its own thread and posts an `Update` when there is news. Other threads queue calls.

    It is WAITING until a run appears, LOADING while it first reads that run, and then LIVE, or REPLAYING for
    `dmon replay`. A playback key leads from LIVE to REPLAYING, and rejoining or playing to the end leads
    back. A change to another run leads to LOADING again.
    """

    def __init__(self, query: Query, replay: ReplayOptions | None = None) -> None:
        self._runs = LiveRuns(query, FIRST_JOIN_S)
        self._selection = Selection(self._runs, fixed=replay is not None)
        self._replay, self._request = replay, ViewRequest()
        self._playback: Playback | None = None
        # Not a SimpleQueue, whose `get` waits for ever on Python 3.10 if its timeout has just run out.
        self._calls: queue.Queue[Callable[[], None]] = queue.Queue()
        self._woken = self._stopped = self._is_array = False
        self._local_gpus = LocalGpus()
        self._file_events = FileEvents(self._wake)
        self._latest, self._busy = Update(), True
        self._loaded: OpenRun | None = None
        self._run_list = RunList(self._runs)
        self._all_events: tuple[OpenRun | None, int, tuple[RunEvent, ...]] = (None, 0, ())
        self._ticked = time.monotonic()
        self._redraw_due = -math.inf
        # When the round that is under way began.
        self._reading_since = math.inf

    @property
    def state(self) -> MonitorState:
        if self._selection.opened is None:
            return MonitorState.WAITING
        if self._selection.opened is not self._loaded:
            return MonitorState.LOADING
        return MonitorState.REPLAYING if self._playback else MonitorState.LIVE

    def start(self, post: Callable[[Update | Exception], object]) -> None:
        """A daemon, since a read from a dead file server can block for ever and must not keep dmon alive."""
        threading.Thread(target=self._loop, args=(post,), name="monitor", daemon=True).start()
        threading.Thread(target=self._warn_if_stuck, args=(post,), name="stuck", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._calls.put(lambda: None)

    def request(self, request: ViewRequest) -> None:
        self._calls.put(lambda: setattr(self, "_request", request))

    def select(self, path: Path) -> None:
        self._calls.put(lambda: self._selection.pick(path))

    def overlay(self, paths: Sequence[Path]) -> None:
        """Show the first run, and overlay the others and no more."""
        self._calls.put(lambda: self._selection.overlay(paths))

    def toggle_overlay(self, path: Path) -> None:
        self._calls.put(lambda: self._selection.toggle_overlay(path))

    def choose_metric(self, choice: MetricChoice | None) -> None:
        """The headline of all runs. None goes back to each run's default."""

        def call() -> None:
            self._runs.choose_metric(choice)
            self._run_list = RunList(self._runs)

        self._calls.put(call)

    def control_playback(self, move: Callable[[Playback, Timeline], Playback | None]) -> None:
        """Move through the run's history. A live run is paused first, and None rejoins it."""

        def call() -> None:
            if (opened := self._selection.opened) and opened.run.caught_up:
                timeline = Timeline.of(opened.run)
                before = self._playback or Playback.of(timeline, timeline.end, playing=False)
                self._playback = move(before, timeline)
                if self._replay and self._playback is None:
                    self._playback = Playback(timeline.end, before.speed, playing=False)
                self._ticked = time.monotonic()

        self._calls.put(call)

    def take_stacks(self, post: "Callable[[StackReport | InputError], object]") -> None:
        """Posts the shown run's stacks, or why there are none, once they are in."""

        def call() -> None:
            # Not at the top, where it would delay the first frame.
            from dmon.live import stacks

            if opened := self._selection.opened:
                position = self._playback.position if self._playback else None
                stacks.take(opened, position, post)

        self._calls.put(call)

    def tick(self, asked: bool = True) -> Update | None:
        """One round of reading. None if the screen already shows all that there is."""
        now, was_busy, self._busy = time.time(), self._busy, False
        if relisted := self._runs.relist(self._woken):
            self._woken = False
            self._is_array = catalog.names_array(self._runs.query, self._runs.found.runs)
        before = self._selection.opened
        self._busy |= self._selection.refresh(relisted, self._latest.run)
        if (opened := self._selection.opened) is None:
            update = Update(message=self._waiting_message())
        elif self.state is MonitorState.LOADING and (
            loading := self._load(opened, now, opened is not before)
        ):
            update = loading
        else:
            changed = self._refresh(opened, now) | self._play(opened)
            if not (asked or changed or was_busy or self._busy or time.monotonic() >= self._redraw_due):
                return None
            update = self._update(opened, now)
        self._latest = replace(update, is_array=self._is_array)
        return self._latest

    def _loop(self, post: Callable[[Update | Exception], object]) -> None:
        asked, watched = True, None
        try:
            while not self._stopped:
                began, shown_before = time.thread_time(), self._latest.run
                self._reading_since = time.monotonic()
                if update := self.tick(asked):
                    post(update)
                    if update.run and not shown_before:
                        time.sleep(FIRST_FRAME_S)
                if not self._busy and watched is not self._runs.found:
                    watched = self._runs.found
                    shown = [self._latest.run.path] if self._latest.run else []
                    self._file_events.watch([*self._runs.query.paths, *shown])
                took_s, self._reading_since = time.monotonic() - self._reading_since, math.inf
                asked = self._sleep(time.thread_time() - began, took_s) or took_s > STUCK_S
        except Exception as error:
            post(error)
        finally:
            self._file_events.stop()

    def _warn_if_stuck(self, post: Callable[[Update], object]) -> None:
        """Without this, a run whose file server has gone would still look as if it were running."""
        while not self._stopped:
            time.sleep(STUCK_S / 4)
            if (waited := time.monotonic() - self._reading_since) > STUCK_S:
                notice = f"The file system has not answered for {words.duration(waited)}."
                post(replace(self._latest, message=notice))

    def _sleep(self, cost_s: float, took_s: float) -> bool:
        """Wait for the next tick, or for queued calls. Returns whether there were any."""
        tick_s = PLAYING_TICK_S if self._playback and self._playback.playing else LIVE_TICK_S
        tick_s = max(tick_s, min(cost_s * TICK_COSTS, LONGEST_TICK_S))
        try:
            self._calls.get(timeout=0 if self._busy else max(tick_s - took_s, min(cost_s, LONGEST_TICK_S)))()
        except queue.Empty:
            return False
        time.sleep(min(cost_s, KEY_FRAME_S))
        while not self._calls.empty():
            self._calls.get()()
        return True

    def _wake(self) -> None:
        self._woken = True

    def _waiting_message(self) -> str:
        query = self._runs.query
        if self._busy:
            return f"Reading {query.where} ..."
        if query.job and (job := query.slurm.job(query.job)):
            return job.summary + (" Waiting for its log." if job.active else " It printed no training lines.")
        if not query.paths:
            return f"Slurm does not answer for job {query.job}. Waiting for its log to appear here."
        found = self._runs.found
        if not any(map(os.path.exists, query.paths)):
            return " ".join([f"Waiting for {query.where} to appear.", *found.notices[:1]])
        why = next(iter(self._runs.problems), catalog.nothing_found(query, found) if found.files_seen else "")
        return f"Waiting for a run in {query.where}. {why}".rstrip()

    def _load(self, opened: OpenRun, now: float, fresh: bool) -> Update | None:
        """What to show while a run's history is first read; None once it is in."""
        run, self._busy = opened.run, True
        if fresh:
            self._playback = None
        if not fresh or not (run.caught_up or any(log.reader.offset for log in run.logs)):
            run.refresh(now, FIRST_SLICE_S if fresh else LOAD_SLICE_S)
        if run.caught_up:
            self._loaded = opened
            if self._replay:
                self._begin_replay(Timeline.of(run), self._replay)
            return None
        shown = self._latest.run
        if fresh:
            shown = None if self._replay else preview(run.files, self._runs.query)
        return Update(shown, f"Reading {run.files.name} ...", run.share_read)

    def _begin_replay(self, timeline: Timeline, replay: ReplayOptions) -> None:
        # By default from the first step, since a start-up can be minutes of nothing to see.
        position, playing = timeline.position_of(replay.at_step or 0), replay.at_step is None
        position = position if playing else timeline.stepped(position, 0)
        self._playback = Playback.of(timeline, position, playing, replay.speed)
        self._ticked = time.monotonic()

    def _refresh(self, opened: OpenRun, now: float) -> bool:
        changed = False
        for each in [opened, *self._selection.overlaid]:
            changed |= each.run.refresh(now, LOAD_SLICE_S * (TICK_COSTS if each is opened else 1))
            self._busy |= not each.run.caught_up
        return changed

    def _play(self, opened: OpenRun) -> bool:
        seconds, self._ticked = time.monotonic() - self._ticked, time.monotonic()
        if not (before := self._playback) or not before.playing:
            return False
        self._playback = before.after(seconds, Timeline.of(opened.run))
        if not self._playback.playing and not self._replay:
            self._playback = None
        return True

    def _update(self, opened: OpenRun, now: float) -> Update:
        began, request = time.thread_time(), self._request
        moment = Timeline.of(opened.run).moment(self._playback.position) if self._playback else LATEST
        # The end of a replay is the run as it stood at its last record, however long ago that was.
        at = max(opened.run.last_write, 0) if self._replay else now
        run = opened.snapshot(at, moment, request.curves, request.profile)
        if moment == LATEST or self._all_events[:2] != (opened, opened.run.version):
            whole = run if moment == LATEST else opened.snapshot(at)
            self._all_events = (opened, opened.run.version, whole.events)
        loaded = [each for each in self._selection.overlaid if each.run.caught_up]
        overlay = tuple(each.snapshot(now, LATEST, request.curves) for each in loaded)
        listing, unlisted = self._run_list.refresh(run, now, LOAD_SLICE_S) if request.listing else ((), 0)
        self._busy |= unlisted > 0
        has_other_runs = self._selection.has_other_runs()
        listed = self._run_list.open_paths if request.listing else set()
        self._runs.keep_only(self._selection.paths | listed)
        idle_s = max(IDLE_TICK_S, (time.thread_time() - began) / IDLE_SHARE)
        self._redraw_due = time.monotonic() + idle_s
        outputs = output_files_at(opened.run, moment) if request.output else ()
        job = None
        if moment == LATEST and not self._replay:
            query, files = self._runs.query, opened.run.files
            job = query.job_behind(files, catalog.job_of(query, files) or run.job_id, opened.run.last_write)
            run = self._local_gpus.add_to(with_slurm_state(run, job, opened.run))
        notice, events = self._selection.notice, self._all_events[2]
        update = Update(run, notice, None, self._playback, overlay, listing, unlisted, outputs, events, job)
        board = rank([Result.of(each) for each in (run, *overlay)]) if overlay else None
        return replace(update, overlay_board=board, has_other_runs=has_other_runs)
