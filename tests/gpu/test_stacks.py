"""`dmon stacks` on a plain job whose waiting ranks stand at a synchronisation, and not in the collective."""

import json
import subprocess
import sys

import pytest

from tests.gpu.loops import FAULT_STEP, LOOP
from tests.harness.jobs import environment

ARRIVES = f"    if step == {FAULT_STEP} - 2:\n        Path(f'arrived{{RANK}}').touch()\n    note_end()\n"
# Yama's refusal, in which /proc stays readable, cannot be had on every kernel.
WITHOUT_PTRACE = """
import json, sys
from dmon.actions.stacks import stacks_json
from dmon.stacks import folding, node, py_spy, values
def refuse(*arguments, pid):
    raise py_spy.Unreadable(py_spy.FORBIDDEN)
py_spy._run = refuse
answer = node.look(values.Request(values.Selector(pid=int(sys.argv[1])), 60))
print(json.dumps(stacks_json(folding.report_of(values.Answers((answer,))))))
"""


def report_on(
    train, gpus, env, ranks=2, program=("-m", "tui", "stacks", "--json", "--pid"), sees_gpus=True, tries=10
):
    source = LOOP.replace("    note_end()\n", ARRIVES)
    seen = gpus.env(ranks) if sees_gpus else {}
    with train.started(source, ranks=ranks, plain=True, env=env) as run:
        run.until(lambda: all((run.folder / f"arrived{rank}").exists() for rank in range(ranks)))
        for _ in range(tries):
            command = [sys.executable, *program, str(run.warm.pid)]
            report = json.loads(subprocess.check_output(command, env=environment(**seen)))
            shares = [each["gpu_util_pct"] or 0 for group in report["groups"] for each in group["processes"]]
            if all(g["motion"] != "moves" for g in report["groups"]) and not any(1 <= s < 95 for s in shares):
                break
    return report


@pytest.mark.parametrize(
    ("mode", "fault", "every", "sees_gpus", "function"),
    [
        ("ddp", "data", 1, True, "load_shard"),
        pytest.param("ddp", "after_backward", 1, False, "log_histograms", marks=pytest.mark.slow),
        pytest.param("by_hand", "after_backward", 500, True, "log_histograms", marks=pytest.mark.slow),
        pytest.param("fsdp2", "data", 500, False, "load_shard", marks=pytest.mark.slow),
    ],
)
def test_the_rank_that_is_stuck_on_its_host_is_named(train, gpus, mode, fault, every, sees_gpus, function):
    """With EVERY=500, the other rank stands wherever its launch queue filled up."""
    report = report_on(train, gpus, {"MODE": mode, "FAULT": fault, "EVERY": every}, sees_gpus=sees_gpus)
    assert report["suspect"]["rank"] == 1 and report["groups"][0]["stack"][0]["function"] == function, report


@pytest.mark.slow
def test_a_rank_alone_in_a_barrier_is_named_against_two_that_wait_for_their_gpus(train, gpus):
    gpus.need_simulator("collectives that do not match, on which NCCL may do anything")
    report = report_on(train, gpus, {"MODE": "ddp", "FAULT": "barrier"}, ranks=3)
    assert report["suspect"]["rank"] == 1 and "save_alone" in report["message"], report


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 500])
def test_a_kernel_that_never_ends_looks_like_a_wait_so_nobody_else_is_blamed(train, gpus, every):
    report = report_on(train, gpus, {"MODE": "ddp", "FAULT": "kernel", "EVERY": every})
    assert report["suspect"] is None and sum(len(group["ranks"]) for group in report["groups"]) == 2, report


@pytest.mark.slow
def test_without_ptrace_the_idle_gpu_shows_the_process(train, gpus):
    report = report_on(train, gpus, {"MODE": "ddp", "FAULT": "data"}, program=("-c", WITHOUT_PTRACE))
    idle, busy = (group["processes"][0] for group in report["groups"])
    assert "leaving its GPU idle" in report["message"] and report["suspect"], report
    assert idle["gpu_util_pct"] < 1 and busy["gpu_util_pct"] >= 95 and idle["wchan"]


@pytest.mark.slow
def test_a_slow_rank_of_a_job_that_trains_on_is_not_named(train, gpus):
    env = {"MODE": "ddp", "WORK_S": 0.1, "LATE_DATA_S": 0.3}
    report = report_on(train, gpus, env, tries=1)
    # The rank that waits for most of each step may be seen at that one place in every look.
    assert report["suspect"] is None and "moves" in {group["motion"] for group in report["groups"]}, report
