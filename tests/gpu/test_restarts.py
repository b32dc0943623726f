"""What NCCL leaves behind when an attempt or a job ends, and what a launch says about it."""

import pytest

from harness.launch import environment
from harness.launch.options import Options
from tests.harness import jobs

TIMES_OUT_ONCE = """
dist = torch.distributed
total = torch.ones(1, device="cuda")
dist.all_reduce(total)
# Where NCCL's watchdog reports a timeout, and where its monitor looks for the other ranks' reports.
store = dist.distributed_c10d._get_default_store()._underlying_non_prefix_store
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
print(f"attempt {attempt}: sum {total.item():g}, stale {store.check(['exception_dump'])}")
dist.barrier()
if attempt == "0" and RANK == 0:
    store.set("exception_dump", bytes(4))
    os.abort()
"""


@pytest.mark.slow
def test_no_key_of_a_failed_attempt_reaches_the_next(train, gpus, tmp_path):
    script = train.script(tmp_path, TIMES_OUT_ONCE)
    job = jobs.run(tmp_path, "--nproc", 2, "--max-restarts", 1, script, env=gpus.env(2))
    assert all("attempt 1: sum 2, stale False" in job.out(rank) for rank in range(2))


ENDINGS = """
from harness.parallel import private_group
private_group.SHUTDOWN_S, nccl = 0.5, torch.distributed.ProcessGroupNCCL
def shutdown(group, original=nccl.shutdown):
    print("shutting down", flush=True)
    time.sleep(600) if "stuck" in os.environ else original(group)
nccl.shutdown = shutdown
fit(mlp().cuda(), DataLoader(TensorDataset(X.cuda(), Y.cuda()), 8), epochs=1)
assert "fails" not in os.environ
"""


@pytest.mark.parametrize(("ending", "code", "shutdowns"), [("ends", 0, 2), ("stuck", 0, 2), ("fails", 1, 0)])
def test_the_private_group_is_shut_down_and_no_rank_waits_long_for_that(train, ending, code, shutdowns):
    run = train(ENDINGS, env={ending: 1}, check=False)
    assert (run.code, run.output.count("shutting down")) == (code, shutdowns), run.output


@pytest.mark.parametrize(
    ("tasks", "per_task", "visible", "is_hidden"),
    [
        (2, "1", "0", True),
        (2, "a100:1", "1", True),
        (2, "1", "0,1", False),
        (1, "1", "0", False),
        (2, "", "0", False),
    ],
)
def test_gpus_per_task_is_known_to_hide_the_peers_gpus(tasks, per_task, visible, is_hidden):
    slurm = {"JOB_ID": 1, "STEP_ID": 0, "STEP_NODELIST": "a", "NODEID": 0, "PROCID": 0, "LOCALID": 0}
    slurm |= {"STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": tasks, "GPUS_PER_TASK": per_task}
    env = {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {"CUDA_VISIBLE_DEVICES": visible}
    assert environment.hides_gpus(environment.find(Options("train.py"), env), env) == is_hidden
