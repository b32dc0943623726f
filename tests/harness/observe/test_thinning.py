"""A log that `--log-every` has thinned is judged as the whole log is, live and in a replay."""

import random
import time
from dataclasses import asdict

import pytest

from dmon import catalog
from dmon.catalog import Query
from dmon.model.reading import beat_thinning
from dmon.model.run import Run
from dmon.model.timeline import Moment
from dmon.probes.reading import GpuReading
from dmon.snapshot.build import OpenRun
from harness.observe.thinning.beats import BeatThinner
from harness.observe.thinning.gpus import GpuThinner
from harness.observe.thinning.steps import StepThinner
from parsers.detect import ReadOptions
from tests import logs
from tests.logs import T0

RANKS, EVERY, SECONDS = 4, 100, 420
WAITING = '  File "/x/site-packages/torch/distributed/distributed_c10d.py", line 1, in all_reduce\n'
WORKING = '  File "train.py", line 7, in work\n'
THINNED = {"log_every": EVERY, "gpu_every_s": GpuThinner(EVERY).every_s}


def records_of(rank, fault, culprits, began, ended, step_s):
    """Every record of a rank whose job takes no step from the second `began` to the second `ended`."""
    is_culprit, phase, step = rank in culprits, random.Random(rank).random(), 0
    is_mute = is_culprit and fault in ("frozen", "lost")
    stepped = 0
    for second in range(1, SECONDS):
        now, is_held = T0 + second, began < second <= ended
        if not is_held and second - stepped >= step_s:
            step, stepped = step + 1, second
            if step == 1:
                yield logs.record("info", now, first_step_at=now, step_s=step_s)
            yield logs.record("step", now, step=step, loss=2.0, step_s=step_s)
        if second % 2 == 0 and not (is_held and is_mute):
            works = is_held and is_culprit
            yield {
                **logs.record("beat", now + phase, step=step, collectives=step + (is_held and not works)),
                "phase": "eval"
                if works and fault == "evaluates"
                else "sync"
                if is_held and not works
                else "data",
                "moving": second - stepped < 2 or (works and fault == "evaluates"),
                "stack": (WORKING if works else WAITING) if second - stepped >= step_s + 5 else None,
                "activity": None,
                "out_bytes": 0,
            }


def write_job(
    folder, is_thinned, fault=None, culprits=(), began=0, ended=0, step_s=1, ranks=RANKS, until=SECONDS
):
    for rank in range(ranks):
        thinners = {"step": StepThinner(EVERY), "beat": BeatThinner(EVERY)} if is_thinned else {}
        records = [logs.start(rank, ranks, host=f"node{rank // 2}", **(THINNED if is_thinned else {}))]
        for record in records_of(rank, fault, culprits, began, ended, step_s):
            if record["time"] <= T0 + until:
                records += thinners[record["event"]].feed(record) if record["event"] in thinners else [record]
        logs.append(folder / f"rank{rank}.jsonl", *records)
    for second in range(began + 8, min(ended, until), 5) if fault == "frozen" else ():
        stalls = ({"rank": rank, "state": "stopped", "silent_s": second - began} for rank in culprits)
        launch = [logs.record("launch", T0, v=1, host="node0", pid=1)] * (second == began + 8)
        logs.append(
            folder / "node-node0.jsonl", *launch, *(logs.record("stall", T0 + second, **s) for s in stalls)
        )
    return folder


def replayed(opened, seconds):
    return {second: opened.snapshot(0, Moment(0, time=T0 + second)) for second in seconds}


@pytest.mark.parametrize("began", [20, 139, 161])
@pytest.mark.parametrize(
    ("fault", "culprits", "ranks"),
    [("sleeps", [2], 4), ("frozen", [0], 4), ("frozen", [0], 1), ("lost", [2, 3], 4), ("lost", [0, 1], 4)],
)
def test_a_hang_is_named_as_soon_and_ends_as_soon(tmp_path, fault, culprits, ranks, began):
    def hung(is_thinned):
        folder = write_job(
            tmp_path / str(is_thinned), is_thinned, fault, culprits, began, began + 90, ranks=ranks
        )
        runs = replayed(logs.observe(folder), range(3, began + 130, 2))
        assert {run.state for run in runs.values()} == {"running", "hung"}
        return {
            s: (run.diagnosis.rank, f"at step {began}:" in run.diagnosis.message)
            for s, run in runs.items()
            if run.diagnosis
        }

    whole, thinned = hung(False), hung(True)
    assert set(thinned.values()) == {(culprits[0], ranks > 1)}
    assert abs(min(thinned) - min(whole)) <= 2
    assert abs(max(thinned) - max(whole)) <= 2


@pytest.mark.parametrize("hang_after", [None, 20])
@pytest.mark.parametrize(
    "job",
    [
        {},
        {"step_s": 7},
        {"fault": "evaluates", "culprits": [1], "began": 130, "ended": 330},
        {"fault": "frozen", "culprits": range(RANKS), "began": 150, "ended": 166},
    ],
    ids=["steps", "slow steps", "evaluation", "all hold the GIL"],
)
def test_a_healthy_job_is_running_at_every_moment(tmp_path, job, hang_after):
    opened = logs.observe(write_job(tmp_path / "whole", True, **job), hang_after=hang_after)
    runs = list(replayed(opened, range(8, SECONDS, 3)).values())
    for until in range(9, SECONDS, 29):
        opened = logs.observe(
            write_job(tmp_path / str(until), True, until=until, **job), hang_after=hang_after
        )
        runs.append(opened.snapshot(opened.run.last_write + T0 + until - opened.run.last_time))
    assert {rank.state for run in runs for rank in run.ranks} == {"running"}
    assert job or not any(run.remark for run in runs if run.step)
    assert "No step has a record yet" in runs[0].remark
    assert ("fault" in job and job["fault"] == "evaluates") == any(
        "rank 1 is evaluating" in (run.remark or "") for run in runs
    )


def test_slow_steps_are_no_hang_before_the_first_step_record(tmp_path):
    runs = replayed(logs.observe(write_job(tmp_path, True, step_s=90)), range(91, SECONDS, 7))
    assert {run.state for run in runs.values()} == {"running"}


def test_a_job_that_is_killed_whole_turns_silent(tmp_path):
    assert logs.snapshot(write_job(tmp_path, True), later_s=61).state == "silent"


def test_beats_that_the_memory_ceiling_drops_are_no_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(beat_thinning, "NEWEST_BEATS", 1)
    write_job(tmp_path, True, "lost", [2, 3], 250, 340)
    run = Run(catalog.find(Query((tmp_path,))).runs[0], ReadOptions(), "once")
    run.refresh(time.time())
    assert all(beat_thinning.thin_beats(proc, keep_rows=False) for proc in run.attempts[0].procs.values())
    states = {second: each.state for second, each in replayed(OpenRun(run), range(5, SECONDS, 10)).items()}
    assert {second: state for second, state in states.items() if state != "running"} == dict.fromkeys(
        (315, 325, 335), "hung"
    )


def test_a_long_evaluation_logs_no_stack_and_a_wait_logs_one_in_five_minutes():
    for rank, stacks in [(0, 0), (1, 2)]:
        thinner, beats = BeatThinner(EVERY), records_of(rank, "evaluates", [0], 50, 380, 1)
        written = [each for beat in beats if beat["event"] == "beat" for each in thinner.feed(beat)]
        assert sum(bool(beat.get("stack")) for beat in written) == stacks


def test_one_throttled_or_full_reading_raises_an_alert_that_ends_and_a_peak_is_kept(tmp_path):
    thinner, written = GpuThinner(EVERY), []
    logs.write_run(tmp_path, 1, 1500, end=None, **THINNED)
    for second in range(5, 1500, 5):
        used = {300: 97, 1000: 80}.get(second, 50)
        throttle = ("hw_thermal",) if second == 600 else ("sw_power_cap",) * (second % 2)
        reading = asdict(GpuReading(0, used_bytes=used, total_bytes=100, util_pct=99, throttle=throttle))
        written += thinner.feed(logs.record("gpu", T0 + second) | reading, is_stuck=False)
    logs.append(tmp_path / "rank0.jsonl", *written)
    run = logs.snapshot(tmp_path)
    assert len(written) < 25
    assert 80 in [reading["used_bytes"] for reading in written]
    assert [(a.kind, a.step, a.end_step < a.step + 20) for a in sorted(run.alerts, key=lambda a: a.step)] == [
        ("vram_high", 300, True),
        ("gpu_throttle", 600, True),
    ]
    assert all(logs.snapshot(tmp_path, at=step).ranks[0].gpu.util_pct == 99 for step in (150, 1499))


def test_a_real_rank_that_is_stuck_before_its_first_step_record_is_named(train):
    source = """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(20):
            time.sleep(1e4 if (RANK, step) == (1, 7) else 0)
            model(torch.randn_like(X)).sum().backward()
            optimizer.step()
    """
    with train.started(source, flags=["--log-every", EVERY]) as job:
        job.until(lambda: all(any("same" in beat for beat in job.records(rank, "beat")) for rank in (0, 1)))
        found = job.until(lambda: logs.snapshot(job.run_dir, hang_after=5).diagnosis)
    assert (found.cause, found.rank, "at step 7:" in found.message) == ("hang", 1, True)
    assert not job.records(0, "step")
