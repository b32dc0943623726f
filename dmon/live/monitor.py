"""The thread behind the screen: it paces the updater, takes the screen's calls and posts the updates."""

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dmon import words
from dmon.catalog import Query
from dmon.errors import InputError
from dmon.live.file_events import FileEvents
from dmon.live.playback import Playback
from dmon.live.updater import Updater
from dmon.live.values import ReplayOptions, Update, ViewRequest
from dmon.model.timeline import Timeline
from dmon.snapshot import MetricChoice

if TYPE_CHECKING:
    from dmon.stacks.values import StackReport

# As seldom as still puts a new step on the screen within a second. A replay moves more smoothly.
LIVE_TICK_S, PLAYING_TICK_S = 0.7, 0.2
# Ticks begin this many times their cost apart, up to a limit that keeps a large job's screen fresh.
TICK_COSTS, LONGEST_TICK_S = 6, 1.2
# Between its rounds a large job costs little, and a round itself delays the next step.
BETWEEN_ROUNDS_TICK_S = 0.5
# This thread sleeps, and so frees the GIL, while the screen draws a run's first frame or answers a key.
FIRST_FRAME_S, KEY_FRAME_S = 0.3, 0.1
# A tick that lasts this long is waiting for a file server.
STUCK_S = 10.0


class Monitor:
    """Polls the runs on its own thread, and posts an `Update` with any news. Other threads queue calls."""

    def __init__(self, query: Query, replay: ReplayOptions | None = None) -> None:
        self.updater = Updater(query, replay)
        # Not a SimpleQueue, whose `get` waits for ever on Python 3.10 if its timeout has just run out.
        self._calls: queue.Queue[Callable[[], None]] = queue.Queue()
        self._stopped = False
        self._file_events = FileEvents(lambda: setattr(self.updater, "is_woken", True))
        # When the tick that is under way began.
        self._reading_since = math.inf

    def start(self, post: Callable[[Update | Exception], object]) -> None:
        """A daemon, since a read from a dead file server can block for ever and must not keep dmon alive."""
        threading.Thread(target=self._loop, args=(post,), name="monitor", daemon=True).start()
        threading.Thread(target=self._warn_if_stuck, args=(post,), name="stuck", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._calls.put(lambda: None)

    def request(self, request: ViewRequest) -> None:
        self._calls.put(lambda: setattr(self.updater, "request", request))

    def select(self, path: Path) -> None:
        self._calls.put(lambda: self.updater.selection.pick(path))

    def overlay(self, paths: Sequence[Path]) -> None:
        """Show the first run, and overlay the others and no more."""
        self._calls.put(lambda: self.updater.selection.overlay(paths))

    def toggle_overlay(self, path: Path) -> None:
        self._calls.put(lambda: self.updater.selection.toggle_overlay(path))

    def choose_metric(self, choice: MetricChoice | None) -> None:
        """The headline of all runs. None goes back to each run's default."""
        self._calls.put(lambda: self.updater.choose_metric(choice))

    def control_playback(self, move: Callable[[Playback, Timeline], Playback | None]) -> None:
        """Move through the run's history. A live run is paused first, and None rejoins it."""
        self._calls.put(lambda: self.updater.control_playback(move))

    def take_stacks(self, post: "Callable[[StackReport | InputError], object]") -> None:
        """Posts the shown run's stacks, or why there are none, once they are in."""

        def call() -> None:
            # Not at the top, where it would delay the first frame.
            from dmon.live import stacks

            if opened := self.updater.selection.opened:
                position = self.updater.playback.position if self.updater.playback else None
                stacks.take(opened, position, post)

        self._calls.put(call)

    def _loop(self, post: Callable[[Update | Exception], object]) -> None:
        asked, watched = True, None
        try:
            while not self._stopped:
                began, shown_before = time.thread_time(), self.updater.latest.run
                self._reading_since = time.monotonic()
                if update := self.updater.tick(asked):
                    post(update)
                    if update.run and not shown_before:
                        time.sleep(FIRST_FRAME_S)
                if not self.updater.is_busy and watched is not self.updater.runs.found:
                    watched = self.updater.runs.found
                    shown = [self.updater.latest.run.path] if self.updater.latest.run else []
                    self._file_events.watch([*self.updater.runs.query.paths, *shown])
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
                post(replace(self.updater.latest, message=notice))

    def _sleep(self, cost_s: float, took_s: float) -> bool:
        """Wait for the next tick, or for queued calls. Returns whether there were any."""
        try:
            self._calls.get(timeout=self._wait_s(cost_s, took_s))()
        except queue.Empty:
            return False
        time.sleep(min(cost_s, KEY_FRAME_S))
        while not self._calls.empty():
            self._calls.get()()
        return True

    def _wait_s(self, cost_s: float, took_s: float) -> float:
        opened, playback = self.updater.selection.opened, self.updater.playback
        if self.updater.is_busy:
            return 0.0
        if opened and opened.run.poller.has_rounds and not playback:
            return max(BETWEEN_ROUNDS_TICK_S - took_s, 0.0)
        tick_s = PLAYING_TICK_S if playback and playback.playing else LIVE_TICK_S
        tick_s = max(tick_s, min(cost_s * TICK_COSTS, LONGEST_TICK_S))
        return max(tick_s - took_s, min(cost_s, LONGEST_TICK_S))
