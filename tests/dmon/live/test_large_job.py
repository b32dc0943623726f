"""A job of too many files to read at each update: what it costs the file server, and what it shows."""

import math
import os
import threading
import time

import pytest

from dmon import catalog
from dmon.catalog import Query, live_runs
from dmon.live.updater import Updater
from dmon.model.reading import polling
from tests import logs
from tui.screen.header import header

RANKS, ROUND_S = 40, 5.0


class Job:
    """A run that is followed on a made-up clock, with its opens counted."""

    def __init__(self, folder, monkeypatch):
        monkeypatch.setattr(polling, "MAX_FILES_AT_ONCE", 10)
        monkeypatch.setattr(polling, "OPENS_PER_S", RANKS / ROUND_S)
        monkeypatch.setattr(polling, "QUIET_OPENS_PER_S", 0.1)
        monkeypatch.setattr(polling, "SLOW_OPEN_S", math.inf)
        self.folder, self.step, self.opens, self.before_open = folder, 30, 0, None
        self.now = logs.write_run(folder, RANKS, self.step, began=time.time() - self.step, end=None)
        self.opened = catalog.open_run(catalog.find(Query((folder,))).runs[0], Query((folder,)), "follow")
        self.run, real_open = self.opened.run, os.open

        def counted_open(path, *arguments):
            self.opens += 1
            if self.before_open:
                self.before_open(path)
            return real_open(path, *arguments)

        monkeypatch.setattr(os, "open", counted_open)
        self.go_on(12)

    def write(self, event, ranks=range(RANKS), **fields):
        for rank in ranks:
            logs.append(self.folder / f"rank{rank}.jsonl", logs.record(event, self.now, **fields))

    def go_on(self, seconds, steps=True):
        for _ in range(seconds):
            self.now += 1
            if steps:
                self.step += 1
                self.write("step", step=self.step, loss=7.0, step_s=1.0)
            self.run.refresh(self.now)

    def until_a_round_ends(self):
        version = self.run.version
        while self.run.version == version:
            self.go_on(1)

    def snapshot(self):
        return self.opened.snapshot(self.now)


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


def test_each_step_is_seen_at_once_and_each_file_opened_once_a_round(job):
    job.opens = 0
    for _ in range(20):
        job.go_on(1)
        assert job.run.poller.sampled.step == job.step
        assert job.step - ROUND_S <= job.snapshot().step
        assert set(job.snapshot().loss.count) == {RANKS}
    assert job.opens <= 20 / ROUND_S * (RANKS + 3) + 20 * 3


def test_one_ranks_failure_is_named_once_a_step_is_overdue(job):
    job.until_a_round_ends()
    job.write("end", [7], status="failed", error={"type": "ValueError", "message": "bad batch"})
    job.go_on(2, steps=False)
    assert job.snapshot().diagnosis.rank == 7


def test_one_ranks_failure_is_named_within_a_round_while_the_others_go_on(job):
    job.until_a_round_ends()
    job.write("end", [7], status="failed", error={"type": "ValueError", "message": "bad batch"})
    job.go_on(int(ROUND_S) + 1)
    assert job.snapshot().diagnosis.rank == 7


def test_a_step_that_some_ranks_have_not_given_yet_is_not_in_the_mean(job):
    job.until_a_round_ends()
    job.now += ROUND_S + 1
    job.write("step", range(30, RANKS), step=job.step + 1, loss=500.0, step_s=1.0)
    job.run.refresh(job.now)
    seen = job.snapshot()
    assert (seen.step, seen.loss.step[-1], seen.loss.last) == (job.step + 1, job.step, 7.0)
    assert all(alert.step <= job.step for alert in seen.alerts)
    # They never do, so it is the mean over those that did.
    job.go_on(2 * int(ROUND_S), steps=False)
    assert job.snapshot().loss.last == 500.0


def test_ranks_that_were_read_early_in_a_slow_round_are_not_blamed_for_a_hang(job, monkeypatch):
    def beat():
        job.now += 2
        job.write("beat", set(range(RANKS)) - {25}, step=job.step, phase="sync", moving=False)
        job.write("beat", [25], step=job.step, phase="data", moving=False)

    for _ in range(35):
        beat()
    monkeypatch.setattr(polling.time, "monotonic", lambda: job.now)
    job.before_open = lambda path: beat()
    job.run.refresh(job.now)
    assert (job.snapshot().state, job.snapshot().diagnosis.rank) == ("hung", 25)


def test_a_finished_job_is_left_alone_until_it_starts_again(job):
    job.write("end", status="finished")
    job.go_on(2000, steps=False)
    job.opens = 0
    job.go_on(1000, steps=False)
    assert job.snapshot().state == "finished"
    assert job.opens <= 3 * (RANKS + 3) + 1000
    logs.write_run(job.folder, RANKS, job.step + 2, first=job.step + 1, began=job.now, end=None)
    job.go_on(4, steps=False)
    assert (job.snapshot().attempts, job.snapshot().state) == (2, "running")


def test_a_large_folder_is_listed_again_when_it_changes_and_seldom_otherwise(tmp_path, monkeypatch):
    monkeypatch.setattr(live_runs, "MANY_FILES", 10)
    monkeypatch.setattr(live_runs, "LISTED_PER_S", 0.01)
    monkeypatch.setattr(live_runs, "RELIST_COSTS", 1e-9)
    logs.write_run(tmp_path, RANKS, 2)
    runs, clock = live_runs.LiveRuns(Query((tmp_path,))), iter(range(0, 1 << 20, 10))
    listings = 0
    for _ in range(200):
        monkeypatch.setattr(live_runs.time, "monotonic", next(clock).__float__)
        listings += runs.relist()
    assert listings < 10
    os.utime(tmp_path, (1, 1))
    assert runs.relist()


def test_the_screen_gets_the_step_between_rounds_and_says_where_all_ranks_were(tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "MAX_FILES_AT_ONCE", 10)
    monkeypatch.setattr(polling, "OPENS_PER_S", 0.001)
    monkeypatch.setattr(polling, "WRITE_LAG_S", -1000)
    now = logs.write_run(tmp_path, RANKS, 5, began=time.time() - 5000, step_s=1000, end=None)
    updater = Updater(Query((tmp_path,), hang_after=1e6))
    while updater.tick() is None or updater.is_busy:
        pass
    logs.append(tmp_path / "rank0.jsonl", logs.record("step", now + 1, step=6, loss=50.0))
    monkeypatch.setattr(time, "time", lambda: now + 600)
    update = updater.tick(asked=False)
    assert (update.run.step, update.all_read_at, update.run.loss.step[-1]) == (6, 5, 5)
    for width in (50, 160):
        text = "".join(text for line in header(update, width, 24, "") for text, _ in line)
        assert "step 6" in text and "ranks read at step 5" in text


def test_the_screen_follows_a_job_whose_every_open_takes_5_ms(tmp_path, monkeypatch, watch):
    monkeypatch.setattr(polling, "MAX_FILES_AT_ONCE", 10)
    real_open, openers = os.open, set()

    def slow_open(path, *arguments):
        openers.add(threading.current_thread().name)
        time.sleep(0.005)
        return real_open(path, *arguments)

    now = logs.write_run(tmp_path, 100, 5, began=time.time() - 5, end=None)
    monkeypatch.setattr(os, "open", slow_open)
    live = watch(tmp_path)
    live.catches_up(5)
    for rank in range(100):
        logs.append(tmp_path / f"rank{rank}.jsonl", logs.record("step", now + 1, step=6, loss=float(rank)))
    live.catches_up(6)
    logs.append(tmp_path / "rank71.jsonl", logs.record("end", now + 2, status="failed", exit_code=1))
    live.until(lambda update: update.run.state == "failed")
    assert [rank.rank for rank in live.update.run.ranks if rank.state == "failed"] == [71]
    assert "fetch" in openers
