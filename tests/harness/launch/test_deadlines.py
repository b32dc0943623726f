"""The launcher's time limits, on real processes and a clock that the test sets."""

import signal
import sys

import pytest

from harness.launch import liveness
from harness.launch.clock import Clock
from harness.launch.rank_process import RankChild
from harness.launch.shutdown import KILL_AFTER_S, Shutdown
from harness.rank_config import RankConfig, RankMessage
from harness.rank_info import RankInfo
from harness.store.local import LocalStore
from tests.harness.jobs import environment, wait_until, write_script

GRACE_S = 30.0


class SetClock(Clock):
    def __init__(self):
        self.wall = 0.0
        super().__init__(lambda: self.wall)

    def advance(self, seconds):
        for _ in range(int(seconds)):
            self.wall += 1
            self.tick()


@pytest.fixture
def deaf_rank(tmp_path, monkeypatch):
    """A shell stands in for Python, and ignores every signal that it can."""
    shell = write_script(tmp_path, "#!/bin/sh\ntrap '' TERM INT USR1\necho up\nexec sleep 999", "python")
    shell.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(shell))
    rank = RankChild(RankConfig(RankInfo(1, 2), str(tmp_path)), [], environment(), pytest.fail)
    wait_until(lambda: rank.output.tail)
    yield rank
    rank.close(with_children=True)
    rank.process.wait()


@pytest.mark.parametrize(
    ("number", "message", "allowed_s"),
    [
        (signal.SIGTERM, RankMessage.ALIVE, KILL_AFTER_S),
        (signal.SIGTERM, RankMessage.HANDLES_SIGTERM, GRACE_S),
        (signal.SIGUSR1, RankMessage.SAVES_ON_SIGNAL, GRACE_S),
        (signal.SIGINT, RankMessage.SAVES_ON_SIGNAL, KILL_AFTER_S),
    ],
)
def test_a_signalled_rank_is_killed_when_its_time_is_up(deaf_rank, number, message, allowed_s):
    clock, deaf_rank.received[message] = SetClock(), ""
    shutdown = Shutdown([deaf_rank], clock, GRACE_S, is_lone=False)
    assert shutdown.forward(number)
    # A repeat of any other signal is the script's to handle, and gives no more time.
    assert shutdown.forward(number) == (number == signal.SIGUSR1)
    clock.advance(allowed_s - 1)
    shutdown.enforce()
    assert not deaf_rank.by_launcher
    clock.advance(1)
    shutdown.enforce()
    assert (deaf_rank.process.wait(), deaf_rank.by_launcher) == (-signal.SIGKILL, True)


def test_a_job_that_trains_on_after_sigusr1_is_neither_killed_nor_counted_as_stopped(deaf_rank):
    clock = SetClock()
    shutdown = Shutdown([deaf_rank], clock, GRACE_S, is_lone=False)
    shutdown.forward(signal.SIGUSR1)
    assert shutdown.was_requested
    clock.advance(3600)
    shutdown.enforce()
    assert not shutdown.was_requested and not deaf_rank.by_launcher


def test_a_launcher_is_silent_only_after_the_limit_and_time_suspended_does_not_count():
    clock, store = SetClock(), LocalStore()
    first, second = (liveness.Liveness(store, index, 2, clock) for index in (0, 1))
    assert not second.is_neighbour_silent() and not first.is_neighbour_silent()
    clock.wall += 3600
    clock.tick()
    assert not first.is_neighbour_silent()
    clock.advance(liveness.SILENT_S)
    assert first.is_neighbour_silent()


def test_idle_time_counts_from_any_ranks_last_progress_and_not_during_start_up():
    clock, store = SetClock(), LocalStore()
    first, second = (liveness.Liveness(store, index, 2, clock) for index in (0, 1))
    first.idle_s(False)
    clock.advance(500)
    assert first.idle_s(False) == second.idle_s(True) == first.idle_s(False) == 0
    clock.advance(7)
    assert first.idle_s(False) == 7
