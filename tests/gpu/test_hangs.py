"""Rank 1 sticks, while the other ranks' hosts run ahead of their GPUs. dmon must name rank 1."""

import time

import pytest

from tests.gpu.loops import FAULT_STEP, LOOP, MODES
from tests.harness import jobs
from tests.logs import observe

QUICK_BEATS = """
from harness.observe import heartbeat
from harness.observe.gpu import clock
heartbeat.TICK_S = heartbeat.BEAT_S = heartbeat.OVERDUE_S = clock.QUIET_S = 0.1
"""
FAULTS = {
    "data": "is in load_shard (train.py:",
    "after_backward": "is in log_histograms (train.py:",
    "barrier": "is in save_alone (train.py:",
    "kernel": "has work on its GPU that does not end",
    "stop": "has sent no heartbeat",
}
QUICK = {("ddp", "after_backward", 1), ("harness", "kernel", 50), ("by_hand", "barrier", 50)}
CASES = [
    pytest.param(mode, fault, every, marks=() if (mode, fault, every) in QUICK else pytest.mark.slow)
    for mode in MODES
    for fault in FAULTS
    for every in (1, 50)
]


def snapshot_now(run):
    return observe(run.run_dir, hang_after=1.5).snapshot(time.time())


def hung(run, is_stopped=False):
    """The run once it hangs at the fault. On a busy machine a heartbeat can be late, which is waited out."""

    def look():
        if len(run.records(0, "step")) < FAULT_STEP:
            return None
        found = snapshot_now(run)
        late = [rank.rank for rank in found.ranks if rank.state == "silent"]
        return found if found.state == "hung" and late == [1] * is_stopped else None

    return run.until(look)


@pytest.mark.parametrize(("mode", "fault", "every"), CASES)
def test_the_stuck_rank_is_named_and_the_others_wait_for_it(train, gpus, mode, fault, every):
    if fault == "barrier":
        gpus.need_simulator("collectives that do not match, on which NCCL may do anything")
    # Two ranks have no majority to go by.
    ranks = 3 if every == 1 and gpus.simulated else 2
    env = {"MODE": mode, "FAULT": fault, "EVERY": every, "WORK_S": 0.004}
    with train.started(QUICK_BEATS + LOOP, ranks=ranks, env=env) as run:
        found = hung(run, is_stopped=fault == "stop")
    assert found.diagnosis.rank == 1 and FAULTS[fault] in found.diagnosis.message, found.diagnosis
    assert {(rank.state, rank.phase) for rank in found.ranks if rank.rank != 1} == {("waiting", "sync")}
    assert FAULT_STEP <= found.step <= FAULT_STEP + 1


def test_a_rank_that_stands_at_loss_item_is_shown_to_wait_for_the_collective(train):
    lines = (train.preamble + QUICK_BEATS + LOOP).splitlines()
    item, backward = (lines.index(line) + 1 for line in ("        loss.item()", "    loss.backward()"))
    with train.started(QUICK_BEATS + LOOP, env={"MODE": "ddp", "FAULT": "data"}) as run:
        found = hung(run).diagnosis
    assert found.message.endswith(f"rank 0 waits for it in a collective launched at train.py:{backward}.")
    host, _, gpu = found.evidence[1].text.partition("The GPU waits for the collective launched at:")
    assert f"line {item}," in host and f"line {backward}," in gpu


def test_a_rank_that_prints_while_the_others_gpus_wait_is_named_only_once_it_falls_quiet(train):
    source = """
from dmon.probes import activity
activity.LOOK_EVERY_S = 0.1
def prints_then_sleeps():
    while not Path("enough").exists():
        print("copying a shard", flush=True)
        time.sleep(0.05)
    time.sleep(9999)
"""
    loop = LOOP.replace("def load_shard(): time.sleep(600)", "def load_shard(): prints_then_sleeps()")

    def is_warned_of():
        return run.records(0, "step") and (found := snapshot_now(run)).concern == "no_steps" and found

    with train.started(QUICK_BEATS + source + loop, env={"MODE": "ddp", "FAULT": "data"}) as run:
        assert "rank 1 is printing output, in prints_then_sleeps" in run.until(is_warned_of).remark
        (run.run_dir.parent.parent / "enough").touch()
        assert hung(run).diagnosis.rank == 1


def test_a_host_that_waits_for_many_steps_of_its_gpu_is_not_hung(train):
    source = """
model = mlp().cuda()
optimizer, x = torch.optim.SGD(model.parameters(), 0.01), X.cuda()
for step in range(12):
    kernel(0.2 * (step > 1))
    model(x).sum().backward()
    optimizer.step()
Path("launched").touch()
torch.cuda.synchronize()
"""
    run = train(QUICK_BEATS + source, ranks=1)
    beats = [
        beat for beat in run.records(0, "beat") if beat["time"] > (run.folder / "launched").stat().st_mtime
    ]
    assert len({beat["step"] for beat in beats if beat["moving"] and beat.get("gpu_state") == "busy"}) > 3


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "fault"), [("ddp", "kernel"), ("by_hand", "after_backward")])
def test_the_rank_is_still_named_after_nccls_watchdog_has_ended_the_job(train, gpus, tmp_path, mode, fault):
    """A rank whose kernel never ends has launched the collective, so it times out as the others do."""
    env = gpus.env(3, SIM_WATCHDOG_S=8) | {"MODE": mode, "FAULT": fault}
    job = jobs.run(tmp_path, "--nproc", 3, train.script(tmp_path, LOOP), env=env, check=False)
    found = observe(job.run_dir).snapshot(time.time())
    assert (found.state, found.diagnosis.cause, found.diagnosis.rank) == ("failed", "collective_timeout", 1)


def test_a_rank_is_named_under_tensor_parallelism(train):
    source = """
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
torch.cuda.set_device(RANK)
mesh = dist.init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
model = parallelize_module(mlp().cuda(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
optimizer, x = torch.optim.SGD(model.parameters(), 0.01), X.cuda()
for step in range(1000):
    kernel(600 if (RANK, step) == (1, FAULT_STEP) else 0)
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
"""
    with train.started(QUICK_BEATS + source.replace("FAULT_STEP", str(FAULT_STEP))) as run:
        found = hung(run).diagnosis
    assert found.rank == 1 and FAULTS["kernel"] in found.message, found


@pytest.mark.slow
def test_ranks_that_fill_their_launch_queues_in_dtensors_operators_are_not_blamed(train, gpus, tmp_path):
    env = gpus.env(2) | {"MODE": "fsdp2", "FAULT": "data", "EVERY": "50", "OPTIMIZER": "AdamW"}
    script = train.script(tmp_path, LOOP)
    job = jobs.run(tmp_path, "--nproc", 2, "--hang-timeout", 10, script, env=env, check=False)
    found = observe(job.run_dir).snapshot(time.time()).diagnosis
    assert found.rank == 1 and FAULTS["data"] in found.message, found
