"""Heartbeats as any program may write them. tests/faults has real hangs."""

import pytest

from tests.logs import T0, append, record, snapshot, write_run

WAITING = '  File "train.py", line 9, in <module>\n  File "/x/site-packages/torch/distributed/distributed_c10d.py", line 1, in all_reduce\n'
LOADING = '  File "train.py", line 7, in <module>\n  File "/x/data.py", line 88, in load_shard\n'


def stuck(folder, seconds, beats, ranks=8, skew=None, step_s=1.0):
    """`beats(rank, second)` gives a heartbeat's fields, or None for no heartbeat."""
    skew = skew or {}
    last = write_run(
        folder, ranks, 20, end=None, step_s=step_s, skew=skew, host=lambda rank: f"node{rank // 4 + 1:02}"
    )
    for rank in range(ranks):
        found = [(second, beats(rank, second)) for second in range(2, seconds + 1, 2)]
        records = [
            record("beat", last + s + skew.get(rank, 0), step=20, **b) for s, b in found if b is not None
        ]
        append(folder / f"rank{rank}.jsonl", *records)


def rank_5_loads(rank, second):
    return {"collectives": 40, "stack": LOADING} if rank == 5 else {"collectives": 41, "stack": WAITING}


@pytest.mark.parametrize("skew", [0, 900, -900])
def test_the_message_names_the_rank_its_host_and_its_line_of_code(tmp_path, skew):
    stuck(tmp_path, 74, rank_5_loads, skew=dict.fromkeys(range(4, 8), skew))
    run = snapshot(tmp_path)
    assert run.diagnosis.message == (
        "Hung for 74 s at step 20: rank 5 (node02) is in load_shard (data.py:88); ranks 0-4, 6, "
        "7 wait for it."
    )
    assert [rank.state for rank in run.ranks[4:6]] == ["waiting", "hung"]
    assert len(run.diagnosis.evidence) == 2


@pytest.mark.parametrize(
    ("seconds", "step_s", "state"),
    [(58, 1, "running"), (62, 1, "hung"), (200, 60, "running"), (320, 60, "hung")],
)
def test_the_threshold_follows_the_pace(tmp_path, seconds, step_s, state):
    stuck(tmp_path, seconds, rank_5_loads, step_s=step_s)
    assert snapshot(tmp_path).state == state


def test_a_whole_node_that_falls_silent_is_named_by_its_first_rank(tmp_path):
    stuck(tmp_path, 90, lambda rank, second: {"stack": WAITING} if rank < 4 else None)
    found = snapshot(tmp_path).diagnosis
    assert (found.rank, found.host) == (4, "node02")


@pytest.mark.parametrize(("seconds", "culprit"), [(12, None), (16, 4)])
def test_a_low_threshold_waits_until_a_node_without_heartbeats_counts_as_silent(tmp_path, seconds, culprit):
    stuck(tmp_path, seconds, lambda rank, second: {"stack": WAITING} if rank < 4 else None)
    found = snapshot(tmp_path, hang_after=10).diagnosis
    assert (found and (found.rank, "no heartbeat" in found.message)) == (culprit and (culprit, True))


def test_no_rank_is_blamed_when_all_wait_in_the_same_place(tmp_path):
    stuck(tmp_path, 90, lambda rank, second: {"collectives": 41, "stack": WAITING})
    found = snapshot(tmp_path).diagnosis
    assert (found.cause, found.rank) == ("hang", None)


@pytest.mark.parametrize(
    "busy",
    [
        lambda second: {"phase": "eval", "moving": True},
        lambda second: {"phase": "compile"},
        lambda second: {"phase": "checkpoint", "out_bytes": second},
    ],
)
def test_long_work_on_rank_0_alone_is_no_hang(tmp_path, busy):
    stuck(tmp_path, 600, lambda rank, second: {"stack": WAITING, "moving": False} if rank else busy(second))
    run = snapshot(tmp_path)
    assert (run.state, run.diagnosis) == ("running", None)
    assert run.remark.startswith("No step for 10 min: rank 0 is")


def test_a_file_that_lags_behind_the_others_is_not_taken_for_a_hang(tmp_path):
    write_run(tmp_path, 2, 200, end=None)
    late = tmp_path / "rank1.jsonl"
    late.write_text("".join(late.read_text().splitlines(True)[:100]))
    run = snapshot(tmp_path, later_s=20)
    assert (run.state, run.diagnosis, run.alerts) == ("running", None, ())


def test_when_every_rank_stops_writing_the_run_is_silent_and_nobody_is_blamed(tmp_path):
    write_run(tmp_path, 2, 20, end=None)
    run = snapshot(tmp_path, later_s=300)
    assert (run.state, run.diagnosis) == ("silent", None)


def test_a_long_start_up_is_no_hang(tmp_path):
    began = write_run(tmp_path, 2, 0, end=None)
    for rank in range(2):
        append(
            tmp_path / f"rank{rank}.jsonl",
            *(record("beat", began + s, step=0, moving=False) for s in range(0, 900, 5)),
        )
    assert snapshot(tmp_path).state == "starting"


def test_a_job_that_was_stopped_because_it_hung_still_names_the_hang(tmp_path):
    stuck(tmp_path, 90, rank_5_loads)
    for rank in range(8):
        append(tmp_path / f"rank{rank}.jsonl", record("end", T0 + 111, status="stopped", signal="SIGTERM"))
    run = snapshot(tmp_path)
    assert (run.state, run.diagnosis.cause, run.diagnosis.rank) == ("stopped", "hang", 5)


def test_a_hang_is_still_named_after_the_heartbeats_have_stopped(tmp_path):
    stuck(tmp_path, 90, rank_5_loads)
    run = snapshot(tmp_path, later_s=7200)
    assert (run.state, run.diagnosis.rank) == ("hung", 5)
    assert run.diagnosis.message.endswith("No rank has written a record for 2h 00m.")


AT_ITEM = '  File "train.py", line 12, in <module>\n'
BARRIER = WAITING.replace("line 9", "line 14").replace("all_reduce", "barrier")
SYNCHRONIZE = AT_ITEM + '  File "/x/site-packages/torch/cuda/__init__.py", line 1, in synchronize\n'
GPU_WAITS = {
    "phase": "sync",
    "gpu_state": "waiting",
    "stack": AT_ITEM,
    "wait_stack": WAITING,
    "collectives": 41,
}
GPU_BUSY = {"phase": "forward", "gpu_state": "busy", "stack": WAITING, "collectives": 90}


@pytest.mark.parametrize(
    ("odd", "others", "culprit"),
    [
        (GPU_BUSY, GPU_WAITS, 1),
        # The others are in a collective that the observer cannot see.
        ({"gpu_state": "idle", "stack": LOADING, "collectives": 95}, GPU_BUSY, 1),
        (GPU_WAITS | {"wait_stack": BARRIER, "collectives": 42}, GPU_WAITS, 1),
        (GPU_BUSY, {"gpu_state": "idle", "stack": SYNCHRONIZE, "collectives": 90}, 1),
        # Hosts that have run ahead by different amounts say nothing.
        (GPU_WAITS | {"stack": LOADING, "collectives": 40}, GPU_WAITS, None),
        (GPU_BUSY | {"stack": AT_ITEM, "collectives": 40}, GPU_BUSY, None),
    ],
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_on_gpus_a_rank_is_judged_by_where_its_gpu_stands(tmp_path, odd, others, culprit, ranks):
    stuck(tmp_path, 90, lambda rank, second: odd if rank == 1 else others, ranks=ranks)
    found = snapshot(tmp_path).diagnosis
    assert (found.cause, found.rank) == ("hang", culprit)


IN_ADAM = AT_ITEM + '  File "/x/site-packages/torch/optim/adam.py", line 1, in _multi_tensor_adam\n'


@pytest.mark.parametrize(
    ("stall", "other", "culprit"),
    [
        ({"stack": IN_ADAM}, {"gpu_state": "idle", "stack": LOADING}, 1),
        ({"stack": IN_ADAM}, GPU_BUSY, 1),
        ({"stack": IN_ADAM}, GPU_WAITS | {"wait_stack": BARRIER}, 1),
        ({"stack": IN_ADAM}, GPU_WAITS, 0),
        ({"stack": LOADING}, GPU_BUSY, 0),
        ({"stack": IN_ADAM, "state": "stopped"}, {"gpu_state": "idle", "stack": LOADING}, 0),
    ],
)
def test_a_rank_that_holds_the_gil_at_a_full_launch_queue_may_only_be_waiting(
    tmp_path, stall, other, culprit
):
    stuck(tmp_path, 90, lambda rank, second: other if rank else None, ranks=2)
    append(tmp_path / "rank0.jsonl", record("info", T0, gpu_uuid="GPU-0"))
    append(
        tmp_path / "node-node01.jsonl",
        record("launch", T0, v=1, host="node01", pid=1),
        record("stall", T0 + 30, attempt=0, rank=0, **{"state": "sleeping"} | stall),
    )
    assert snapshot(tmp_path).diagnosis.rank == culprit


def test_a_job_that_was_stopped_under_a_low_threshold_keeps_its_hang(tmp_path):
    stuck(tmp_path, 20, rank_5_loads)
    for rank in range(8):
        append(tmp_path / f"rank{rank}.jsonl", record("end", T0 + 41, status="stopped", signal="SIGTERM"))
    assert snapshot(tmp_path, hang_after=10).diagnosis.rank == 5


def test_work_outside_training_is_no_hang_but_a_warning_that_says_where(tmp_path):
    at_work = {"moving": True, "activity": "output", "stack": LOADING}
    stuck(tmp_path, 300, lambda rank, second: at_work if rank == 5 else {"moving": False, "stack": WAITING})
    run = snapshot(tmp_path)
    assert (run.state, run.concern) == ("running", "no_steps")
    assert run.remark == "No step for 5 min: rank 5 is printing output, in load_shard (data.py:88)."


@pytest.mark.parametrize(("total", "grows", "state"), [(20, 1, "running"), (20, 0, "hung"), (99, 1, "hung")])
def test_after_the_planned_last_step_any_output_is_progress(tmp_path, total, grows, state):
    stuck(tmp_path, 90, lambda rank, second: {"moving": False, "out_bytes": second * grows}, ranks=1)
    append(tmp_path / "rank0.jsonl", record("info", T0, total_steps=total))
    assert snapshot(tmp_path).state == state
