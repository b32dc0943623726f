"""No command hides an array's failed task."""

import json
import os

import pytest

from dmon.actions import run_waiter
from tests import logs
from tests.commands import refused, steps_text
from tests.dmon.jobs.test_list import CRASH
from tests.screens import DMON, Terminal


def write_tasks(cluster, name="slurm-48211_{}.out"):
    """Task 1 fails, and task 2 is the last to write."""
    for task, text in enumerate((steps_text(1, 100), steps_text(1, 9) + CRASH, steps_text(1, 100))):
        os.utime(cluster.log(name.format(task), text), (1e9 + task, 1e9 + task))
    cluster.log(name.format(1).replace("48211", "148211"), steps_text(1, 100))


def states(done):
    return {run["job_id"]: run["state"] for run in json.loads(done.out)["runs"]}


@pytest.mark.parametrize("name", ["slurm-48211_{}.out", "logs/sweep_48211_{}.log", "logs/a-48211-{}.out"])
@pytest.mark.parametrize("paths", [(), (".",)])
def test_without_slurm_the_tasks_are_told_by_their_names(cluster, dmon, monkeypatch, name, paths):
    write_tasks(cluster, name)
    monkeypatch.chdir(cluster.work)
    expected = {"48211_0": "finished", "48211_1": "failed", "48211_2": "finished"}
    assert states(dmon("status", *paths, "--job", 48211, "--json")) == expected
    assert states(dmon("status", *paths, "--job", "48211_1", "--json")) == {"48211_1": "failed"}
    assert "1 failed, 2 finished" in dmon("status", *paths, "--job", 48211).out
    done = dmon("wait", *paths, "--job", 48211)
    assert done.code == 1 and "KeyError" in done.out and done.out.count("Finished") == 2
    assert done.out.endswith("Array 48211: 1 failed or stopped, 2 finished.\n")
    assert dmon("wait", *paths, "--job", "48211_2").code == 0
    assert refused(dmon("stop", *paths, "--job", 48211), "several runs")


@pytest.mark.parametrize("with_path", [False, True])
def test_a_task_that_left_no_log_is_there(cluster, dmon, monkeypatch, with_path):
    monkeypatch.setattr(run_waiter, "SETTLE_QUIET_S", 0)
    for task, state in enumerate(("COMPLETED", "OUT_OF_MEMORY", "COMPLETED")):
        cluster.accounted(f"48211_{task}", state, JobIDRaw=48213 - task)
    for task in (0, 2):
        cluster.log(f"slurm-48211_{task}.out", steps_text(1, 100))
    paths = [cluster.work] * with_path
    assert states(dmon("status", *paths, "--job", 48211, "--json"))["48211_1"] == "failed"
    done = dmon("wait", *paths, "--job", 48211)
    assert done.code == 1 and "48211_1 is OUT_OF_MEMORY" in done.err
    for command in ("report", "compare", "export"):
        assert "OUT_OF_MEMORY" in "".join(dmon(command, *paths, "--job", 48211)[1:])


def test_a_task_that_died_before_the_harness_began_is_there(cluster, dmon, monkeypatch):
    monkeypatch.chdir(cluster.work)
    logs.write_run(cluster.work / "logs/train-48211_0", job_id="48212")
    for name in ("slurm-48211_0.out", "logs/train-48211_0/rank0.out"):
        cluster.log(name, "")
    cluster.log("slurm-48211_1.out", CRASH)
    runs = json.loads(dmon("status", "--job", 48211, "--json").out)["runs"]
    assert {run["name"]: run["state"] for run in runs} == {
        "train-48211_0": "finished",
        "slurm-48211_1.out": "failed",
    }


def test_without_slurm_a_task_with_no_training_lines_is_not_called_well(cluster, dmon):
    write_tasks(cluster)
    os.utime(cluster.log("slurm-48211_1.out", "pyton: not found\n"), (1e9, 1e9))
    assert "pyton: not found" in dmon("status", cluster.work, "--job", 48211).out
    assert dmon("wait", cluster.work, "--job", 48211).code == 1


def test_wait_goes_on_for_queued_tasks_and_a_timeout_hides_no_failure(cluster, dmon):
    write_tasks(cluster)
    record = "JobId=48211 ArrayJobId=48211 ArrayTaskId=3-9%2 JobName=x\n JobState=PENDING"
    cluster.replace("scontrol", f"echo '{record} WorkDir={cluster.work}'")
    done = dmon("wait", "--job", 48211, "--timeout", 1)
    assert done.code == 1 and "KeyError" in done.out and "Gave up" in done.err


def test_an_array_is_one_row_and_a_json_entry_for_each_task(cluster, dmon, listed):
    write_tasks(cluster)
    for task, state in enumerate(("COMPLETED", "FAILED", "COMPLETED")):
        cluster.accounted(f"48211_{task}", state, JobIDRaw=48212 + task)
    cluster.queued("48211_[3,5-9:2%2]", "PENDING", JobID=48211, Reason="JobArrayTaskLimit")
    assert list(listed()) == [f"48211_{task}" for task in (1, 3, 5, 7, 9, 0, 2)]
    _, array, task, blank, _ = dmon("jobs").out.splitlines()
    assert "48211×7" in array and "1 failed, 4 queued, 2 finished" in array and "KeyError" in array
    assert "48211_1" in task and not blank


def test_tail_and_replay_show_the_task_that_failed(cluster, dmon):
    write_tasks(cluster)
    done = dmon("tail", cluster.work, "--job", 48211)
    assert "KeyError" in done.out and "task 48211_1 of array 48211: 1 failed, 2 finished" in done.err
    with Terminal(DMON, "replay", cluster.work, "--job", 48211, size=(140, 24)) as terminal:
        terminal.wait_for(lambda text: "slurm-48211_1.out" in text and "1 failed, 2 finished" in text)


@pytest.mark.parametrize("old_id", ["48211", "48211_[2%1]"])
def test_a_task_that_the_accounting_still_has_under_its_arrays_id_is_listed_once(cluster, listed, old_id):
    cluster.accounted(old_id, "COMPLETED", JobIDRaw=48211)
    cluster.queued("48211_2", "COMPLETED", JobID=48211)
    assert list(listed()) == ["48211_2"]
