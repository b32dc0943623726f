"""What NCCL leaves behind when an attempt or a job ends, and what a launch says about it."""

import pytest

from harness.launch import environment
from harness.launch.options import Options
from tests.harness import jobs

TIMES_OUT_ONCE = """
from datetime import timedelta
dist, attempt = torch.distributed, os.environ["TORCHELASTIC_RESTART_COUNT"]
dist.all_reduce(total := torch.ones(1, device="cuda"))
# NCCL's watchdog reports a timeout here, beneath all prefixes, and every rank's monitor looks for that.
store = dist.distributed_c10d._get_default_store()
store = getattr(store, "_underlying_non_prefix_store", store)
print(f"attempt {attempt}: sum {total.item():g}, stale {store.check(['exception_dump'])}")
if attempt == "0":
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
if attempt == "0" and RANK == 1:
    time.sleep(600)
dist.all_reduce(total)
total.item()
fit(mlp().cuda(), DataLoader(TensorDataset(X.cuda(), Y.cuda()), 8), epochs=1)
"""


@pytest.mark.slow
def test_a_restart_after_an_nccl_timeout_finds_no_old_key_and_ends_without_a_warning(train, gpus, tmp_path):
    script = train.script(tmp_path, TIMES_OUT_ONCE)
    job = jobs.run(tmp_path, "--nproc", 2, "--max-restarts", 1, script, env=gpus.env(2))
    first, second = job.out(0).split("attempt 1: ")
    assert "collective operation timeout" in first
    assert second.startswith("sum 2, stale False") and "destroy_process_group" not in second
    assert [len(job.steps(rank)) for rank in range(2)] == [3, 3]


ENDINGS = """
import harness.parallel.gpu.shutdown
harness.parallel.gpu.shutdown.TIMEOUT_S, nccl = 0.5, torch.distributed.ProcessGroupNCCL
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
