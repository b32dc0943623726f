"""What only a GPU can show. Skipped without one."""

import shutil

import pytest
import torch

from dmon.probes.gpus import read_gpu
from tests.harness.jobs import ROOT, run, write_script

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")

TRAIN = """
model = mlp().to("cuda:0")
losses = fit(model, DataLoader(TensorDataset(X.to("cuda"), Y.cuda(0)), B))
report(model.cpu(), losses=losses, gpu=torch.cuda.current_device())
"""


def launch(folder, source, ranks, batch=4, env=None):
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / "tests/harness/toy.py", folder)
    job = run(folder, "--nproc", ranks, write_script(folder, "from toy import *" + source), batch, env=env)
    return job, [torch.load(path) for path in sorted(folder.glob("result*.bin"))]


@pytest.mark.parametrize(("gpus", "used"), [pytest.param("0,1", [0, 1], marks=two_gpus), ("0", [0, 0])])
def test_two_ranks_train_one_process_model_with_a_gpu_each_or_one_between_them(tmp_path, gpus, used):
    _, (alone,) = launch(tmp_path / "alone", TRAIN, 1, batch=8)
    _, results = launch(tmp_path / "together", TRAIN, 2, env={"CUDA_VISIBLE_DEVICES": gpus})
    assert [result["gpu"] for result in results] == used
    for result in results:
        torch.testing.assert_close(result["weights"], alone["weights"], rtol=0, atol=1e-5)


@two_gpus
def test_the_default_group_uses_nccl(tmp_path):
    source = """
total = torch.ones(1, device="cuda")
torch.distributed.all_reduce(total)
report(total=total.item(), backend=torch.distributed.get_backend_config())
"""
    for result in launch(tmp_path, source, 2)[1]:
        assert result["total"] == 2 and "cuda:nccl" in result["backend"]


def test_a_step_holds_the_memory_in_use_and_nvml_knows_the_ranks_gpu(tmp_path):
    job, (result,) = launch(
        tmp_path, "\nheld = torch.empty(2**28, dtype=torch.uint8, device='cuda')" + TRAIN, 1
    )
    (uuid,) = (info["gpu_uuid"] for info in job.records(0, "info") if "gpu_uuid" in info)
    assert all(2**28 <= step["vram_bytes"] <= read_gpu(uuid).total_bytes for step in job.steps())
    assert [step["loss"] for step in job.steps()] == pytest.approx(result["losses"])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=two_gpus)])
def test_between_checks_of_the_weights_no_step_waits_for_the_gpu(tmp_path, ranks):
    source = """
model, x, y = mlp().cuda(), X.cuda(), Y.cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(120):
    torch.cuda.set_sync_debug_mode("error" if step > 70 else "default")
    F.mse_loss(model(x + torch.randn_like(x)), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
torch.cuda.set_sync_debug_mode("default")
"""
    job, _ = launch(tmp_path, source, ranks)
    assert sum("loss" in step and "grad_norm" in step for step in job.steps()) == 120
