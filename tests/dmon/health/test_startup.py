"""A job that has not trained yet shows for how long it has been starting, and where it stands."""

import pytest

from tests.logs import T0, append, record, snapshot, start, write_run

LIBRARY = "/env/site-packages/torch/distributed"


def stack(*frames):
    return "".join(f'  File "{file}", line 7, in {function}\n' for file, function in frames)


def not_yet_rank(folder, pid, frames, began=T0, **fields):
    launch = record("launch", began, v=1, host="node01", pid=pid)
    append(
        folder / f"node-node01-pid{pid}.jsonl",
        launch,
        record("starting", began + 90, stack=stack(*frames), **fields),
    )


def test_the_place_is_that_of_the_users_code_and_not_of_its_launcher_or_its_workers(tmp_path):
    not_yet_rank(tmp_path, 1, [("/env/site-packages/torch/distributed/run.py", "main")])
    not_yet_rank(tmp_path, 2, [("main.py", "spawn_ranks")], parent=1)
    not_yet_rank(tmp_path, 3, [("data.py", "tokenize")], parent=2)
    not_yet_rank(tmp_path, 4, [("/usr/lib/python3.11/multiprocessing/pool.py", "worker")], parent=3)
    found = snapshot(tmp_path)
    assert (found.state, found.remark) == ("starting", "Starting for 90 s: in tokenize (data.py:7).")
    assert snapshot(tmp_path, later_s=100).state == "silent"


def test_the_rank_that_the_others_wait_for_comes_first(tmp_path):
    waiting = stack(("train.py", "main"), (f"{LIBRARY}/distributed_c10d.py", "init_process_group"))
    for rank in (0, 2):
        append(
            tmp_path / f"rank{rank}.jsonl",
            start(rank, 4, T0 + 20, waited_s=20),
            record("beat", T0 + 90, step=0, stack=waiting),
        )
    not_yet_rank(
        tmp_path, 9, [("train.py", "<module>"), ("<frozen importlib._bootstrap>", "_find_and_load")], rank=1
    )
    assert snapshot(tmp_path).remark == (
        "Starting for 90 s: rank 1 is importing a module at train.py:7; ranks 0, 2 are waiting in "
        "init_process_group, called in main (train.py:7). Waiting for rank 3 to start."
    )


def test_a_named_run_that_is_started_again(tmp_path):
    not_yet_rank(tmp_path, 1, [("data.py", "tokenize")], began=write_run(tmp_path) + 600)
    assert snapshot(tmp_path).remark == "Starting for 90 s: in tokenize (data.py:7)."


@pytest.mark.parametrize(
    ("exit_fields", "cause"), [({"signal": "SIGKILL"}, "killed"), ({"unexplained": True}, "exception")]
)
def test_a_rank_that_vanishes_is_named_though_its_peer_was_only_terminated(tmp_path, exit_fields, cause):
    last = write_run(tmp_path, end=None)
    launch = record("launch", T0, v=1, host="node01", pid=5)
    append(tmp_path / "node-node01-rank1.jsonl", launch, record("exit", last + 1, rank=1, **exit_fields))
    append(tmp_path / "rank0.jsonl", record("end", last + 1.1, status="stopped", signal="SIGTERM"))
    found = snapshot(tmp_path)
    assert (found.state, found.diagnosis.rank, found.diagnosis.cause) == ("failed", 1, cause)


def test_a_failure_is_not_final_while_torchrun_has_restarts_left(tmp_path):
    write_run(tmp_path, end="failed", may_restart=True)
    assert [snapshot(tmp_path, later_s=seconds).state for seconds in (10, 300)] == ["starting", "failed"]


@pytest.mark.parametrize(("code", "state"), [(2, "failed"), (-15, "finished"), (130, "finished")])
def test_a_command_that_ends_badly_after_its_ranks_have_finished(tmp_path, code, state):
    last = write_run(tmp_path)
    launch = record("launch", T0 - 5, v=1, host="node01", pid=5)
    append(tmp_path / "node-node01-command.jsonl", launch, record("command_exit", last + 1, exit_code=code))
    assert snapshot(tmp_path).state == state
    write_run(tmp_path, first=51, steps=60, began=last + 100)
    assert snapshot(tmp_path).state == "finished"


def test_a_crash_after_a_ranks_end_record_is_a_failure(tmp_path):
    last = write_run(tmp_path)
    launch = record("launch", T0, v=1, host="node01", pid=5)
    append(tmp_path / "node-node01-rank1.jsonl", launch, record("exit", last + 1, rank=1, signal="SIGSEGV"))
    found = snapshot(tmp_path)
    assert (found.state, found.diagnosis.rank, found.diagnosis.cause) == ("failed", 1, "segfault")
