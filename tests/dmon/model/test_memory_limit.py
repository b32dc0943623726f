"""Past the memory ceiling, heartbeats and GPU readings are thinned without losing what went wrong."""

import time

import pytest

from dmon import catalog
from dmon.actions.export import readings
from dmon.catalog import Query
from dmon.model.run import Run
from dmon.model.timeline import Moment
from dmon.snapshot.build import OpenRun
from parsers.detect import ReadOptions
from tests import logs

RANKS, STEPS, PAUSE_AT, PAUSE_S, STUCK_RANK = 10, 900, 100, 90, 4


def write_rank(folder, rank):
    now, records = logs.T0, [logs.start(rank, RANKS)]
    for step in range(1, STEPS + 1):
        throttle = ["hw_thermal"] if (rank, step) == (2, 301) else []
        records += [
            logs.record("step", now := now + 1, step=step, loss=2.0, step_s=1.0),
            logs.record("gpu", now, index=rank % 8, used_bytes=1, total_bytes=2, throttle=throttle),
            logs.record("beat", now, step=step, moving=True),
        ]
        for _ in range(PAUSE_S // 2 if step == PAUSE_AT else 0):
            phase = "data" if rank == STUCK_RANK else "sync"
            records.append(logs.record("beat", now := now + 2, step=step, phase=phase, moving=False))
    logs.append(folder / f"rank{rank}.jsonl", *records)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for rank in range(RANKS):
        write_rank(folder, rank)
    small = Run(catalog.find(Query((folder,))).runs[0], ReadOptions(), "once", ceiling=200_000)
    small.refresh(time.time())
    return OpenRun(small), logs.observe(folder)


def test_less_than_half_of_the_readings_stay_in_memory(both):
    small, _ = both
    assert len(small.run.attempts[0].procs[1].beats) < STEPS / 2
    assert len(small.run.gpu_of[1]) < STEPS / 2


def test_a_replay_still_names_the_rank_that_hung(both):
    for opened in both:
        then = opened.snapshot(0, Moment(0, time=logs.T0 + PAUSE_AT + PAUSE_S - 1))
        assert (then.state, then.diagnosis.rank) == ("hung", STUCK_RANK)


def test_one_throttled_reading_still_raises_its_alert(both):
    for opened in both:
        (alert,) = (alert for alert in opened.snapshot(0).alerts if alert.kind == "gpu_throttle")
        assert (alert.rank, alert.step) == (2, 301)


def test_export_gives_every_reading(both):
    small, whole = both
    assert list(readings(small.run)) == list(readings(whole.run))
