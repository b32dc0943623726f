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


def stack(function, line):
    return f'  File "/code/train.py", line {line}, in {function}\n' + "    # ...\n" * 50


def write_long_pauses(folder, rank, ranks):
    """An evaluation of an hour, and then a hang of an hour in which one rank spins. Then training goes on."""
    now, records = logs.T0, [logs.start(rank, ranks)]
    for step in range(1, 61):
        records.append(logs.record("step", now := now + 1, step=step, loss=2.0, step_s=1.0))
        for beat in range(1800 if step in (20, 40) else 0):
            doing = {
                "phase": "eval",
                "moving": beat % 3 > 0,
                "stack": stack("evaluate", rank * 9999 + beat),
            }
            if step == 40:
                doing = {"phase": "sync", "moving": False, "stack": stack("train", 7)}
            if step == 40 and rank == 2:
                doing = {"phase": "data", "moving": False, "stack": stack("spin", beat)}
            records.append(logs.record("beat", now := now + 2, step=step, **doing))
        records.append(logs.record("beat", now, step=step, moving=True))
    logs.append(folder / f"rank{rank}.jsonl", *records)


@pytest.mark.parametrize("ranks", [4, 10])
def test_long_pauses_keep_few_heartbeats_and_stacks_and_replay_as_before(tmp_path, ranks):
    for rank in range(ranks):
        write_long_pauses(tmp_path, rank, ranks)
    small = OpenRun(Run(catalog.find(Query((tmp_path,))).runs[0], ReadOptions(), "once", ceiling=800_000))
    small.run.refresh(time.time())
    whole, procs = logs.observe(tmp_path), small.run.attempts[0].procs
    assert len(procs[1].beats) < 50 and len(procs[2].beats) < 120
    assert max(len(proc.places) for proc in procs.values()) < 100
    assert "heartbeats and stacks" in small.snapshot(0).notices[0]
    for seconds in [*range(15, 7300, 97), 3705]:
        got, wanted = (each.snapshot(0, Moment(0, time=logs.T0 + seconds)) for each in (small, whole))
        assert (got.state, got.remark) == (wanted.state, wanted.remark)
        if wanted.diagnosis:
            assert got.diagnosis.rank == wanted.diagnosis.rank == 2
            assert "in spin" in got.ranks[2].stack and got.ranks[1].stack == wanted.ranks[1].stack
    assert wanted.state == "hung"


def test_profiles_and_the_ranks_copies_of_a_checkpoint_record_are_bounded(tmp_path):
    logs.write_run(tmp_path, 4, 600, end=None)
    logs.write_profile(tmp_path, 4, 600, every=2)
    for rank in range(4):
        saves = (
            logs.record(
                "checkpoint", logs.T0 + step, step=step, path=f"{step}/{rank}", finite=(rank, step) != (3, 50)
            )
            for step in range(10, 601, 10)
        )
        logs.append(tmp_path / f"rank{rank}.jsonl", *saves)
    small = OpenRun(Run(catalog.find(Query((tmp_path,))).runs[0], ReadOptions(), "once", ceiling=4_000_000))
    small.run.refresh(time.time())
    procs = small.run.attempts[0].procs
    assert sum(proc.record_bytes for proc in procs.values()) < 500_000
    assert sum(record.steps for record in procs[1].profile.records) == 600
    assert [len(proc.checkpoints) for proc in procs.values()] == [60, 8, 8, 9]
    assert small.snapshot(0, Moment(0, 55, logs.T0 + 55)).checkpoint.step == 40
