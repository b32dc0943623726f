"""The estimate of real jobs is the formula's, however the model is spread over the ranks."""

from statistics import median

import pytest

from dmon.model.gpu_peaks import peak_flops
from tests.harness.token_models import GPT_FLOPS, LENGTH, ROWS
from tests.logs import snapshot

SCRIPT = """
    import torch.distributed as dist
    from torch.distributed import fsdp
    from torch.distributed.tensor import parallel
    from tests.harness.token_models import Gpt, ids
    mode = os.environ["MODE"]
    if mode != "harness":
        torch.cuda.set_device(RANK)
        dist.init_process_group("nccl")
    model = Gpt().cuda()
    if "checkpointed" in mode:
        blocks = model.blocks.forward
        model.blocks.forward = lambda x: torch.utils.checkpoint.checkpoint(blocks, x, use_reentrant=True)
    if "fsdp2" in mode:
        for part in (*model.blocks, model):
            fsdp.fully_shard(part)
    if "fsdp1" in mode:
        model = fsdp.FullyShardedDataParallel(model, use_orig_params="orig" in mode)
    if mode == "tp":
        mesh = dist.init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
        for block in model.blocks:
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh, plan)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    for step in range(4):
        for micro_batch in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model((ids() // (1 + RANK * (mode != "tp"))).cuda())
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
SHARDED = ["fsdp2", "fsdp2 checkpointed", "fsdp1", "fsdp1 checkpointed", "fsdp1 orig checkpointed", "tp"]


@pytest.mark.parametrize("mode", ["harness", *(pytest.param(m, marks=pytest.mark.slow) for m in SHARDED)])
def test_the_estimate_is_the_formulas(train, mode):
    run = train(SCRIPT, env={"MODE": mode}, flags=[] if mode == "harness" else ["--observe"])
    (info,) = (record for record in run.records(0, "info") if "flops_per_token" in record)
    assert (info["flops_per_token"], info["precision"]) == (GPT_FLOPS, "bf16")
    if not (peak := peak_flops(info["gpu_name"], "bf16")):
        pytest.skip(f"the peak of {info['gpu_name']} is unknown")
    times = zip(run.column("step_s", 0), run.column("step_s", 1), strict=True)
    rate = median(ROWS * LENGTH / first + ROWS * LENGTH / second for first, second in times)
    mfu = snapshot(run.run_dir).mfu
    assert mfu.source == "estimate"
    assert mfu.share == pytest.approx(GPT_FLOPS * rate / peak / (2 if mode == "tp" else 1), rel=0.01)


def test_a_mig_instance_has_no_estimate(train):
    waits = "    while '\"gpu\"' not in Path('logs/run/rank0.jsonl').read_text(): time.sleep(0.05)"
    run = train(SCRIPT + waits, ranks=1, env={"MODE": "harness", "SIM_MIG": 1})
    assert snapshot(run.run_dir).mfu is None
