import queue
import time

import pytest

from dmon.catalog import Query, live_runs
from dmon.live import monitor, updater
from tests import logs

TIMEOUT_S = 60


def readings(run):
    curve = run.loss
    return {
        "loss": [column.tolist() for column in (curve.step, curve.low, curve.high, curve.count)],
        "ranks": [(rank.rank, rank.step, rank.loss) for rank in run.ranks],
        "counts": (run.step, run.attempts, run.bad_lines),
        "notices": run.notices,
    }


class Watch:
    """A real monitor on its own thread."""

    def __init__(self, path):
        self.path, self.update = path, monitor.Update()
        self._posted = queue.Queue()
        self.monitor = monitor.Monitor(Query((path,)))
        self.monitor.start(self._posted.put)

    def until(self, holds):
        deadline = time.monotonic() + TIMEOUT_S
        while not holds(self.update):
            assert time.monotonic() < deadline, (
                self.update.message,
                self.update.run and readings(self.update.run),
            )
            try:
                self.update = self._posted.get(timeout=1)
            except queue.Empty:
                continue
            if isinstance(self.update, Exception):
                raise self.update

    def until_it_says(self, text):
        self.until(
            lambda update: (
                text in " ".join([update.message or "", *(update.run.notices if update.run else ())])
            )
        )

    def catches_up(self, step):
        """Until it holds what a fresh read of the files gives, which must end at this step."""
        fresh = logs.snapshot(self.path)
        assert fresh.step == step
        self.until(lambda update: update.run and readings(update.run) == readings(fresh))


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.setattr(monitor, "LIVE_TICK_S", 0.03)
    monkeypatch.setattr(updater, "IDLE_TICK_S", 0.5)
    monkeypatch.setattr(monitor, "FIRST_FRAME_S", 0)
    monkeypatch.setattr(live_runs, "RELIST_S", 0.1)
    watches = []

    def start(path):
        watches.append(Watch(path))
        return watches[-1]

    yield start
    for each in watches:
        each.monitor.stop()
