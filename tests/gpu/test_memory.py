"""The `memory` records have what fills the GPU, after the first step and at the moment of an error."""

import pytest

MIB, GIB = 2**20, 2**30
PARTS = ("weights", "gradients", "optimizer", "rest", "unused", "context", "others", "free")
# Each layer has 4 MiB of weights.
LAYERS = """
def layers(count): return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(count)))
def take(mib): return torch.empty(int(mib * 2**20), dtype=torch.uint8, device="cuda")
def fit(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 1024, device="cuda")).sum().backward()
        optimizer.step()
"""


def mib(record, *parts):
    return [round(record[f"{part}_bytes"] / MIB) for part in parts]


def test_the_first_step_counts_shared_weights_once_and_frozen_and_second_models_too(train):
    source = """
x = torch.ones(2, 1024, device="cuda")
model, teacher, on_host = layers(4).cuda(), layers(2).cuda().half().requires_grad_(False), layers(1)
model[1].weight = model[0].weight
model[2].requires_grad_(False)
data, lazy = take(30), nn.LazyLinear(3, device="cuda")
torch.cuda.synchronize()
import gc; gc.disable()
before = SIMULATED and synchronizations()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    model(x).sum().backward()
    optimizer.step()
waits = SIMULATED and synchronizations() - before
del model, teacher, data, optimizer
report(waits=waits, contexts=contexts(), left=torch.cuda.memory_allocated() if SIMULATED else 0)
"""
    run = train(LAYERS + source, ranks=1, gpus=2, flags=["--observe"])
    (record,) = run.records(0, "memory")
    assert record["step"] == 1 and mib(record, "weights", "gradients", "optimizer") == [16, 8, 16]
    assert record["rest_bytes"] >= 30 * MIB and record["others_bytes"] == 0 < record["context_bytes"]
    assert sum(record[f"{part}_bytes"] for part in PARTS) == record["total_bytes"]
    assert not run.result()["waits"] and run.result()["contexts"] == [0] and run.result()["left"] < MIB


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        ("optimizer = torch.optim.Adam(fully_shard(model).parameters())", [8, 8, 16]),
        ("model = FSDP(model); optimizer = torch.optim.Adam(model.parameters())", [8, 8, 16]),
        ("optimizer = ZeRO(model.parameters(), torch.optim.Adam)", [16, 16, 16]),
    ],
    ids=["FSDP2", "FSDP1", "ZeroRedundancyOptimizer"],
)
@pytest.mark.slow
def test_a_sharded_model_counts_the_ranks_own_shards(train, wrap, expected):
    source = f"""
from torch.distributed.fsdp import fully_shard, FullyShardedDataParallel as FSDP
from torch.distributed.optim import ZeroRedundancyOptimizer as ZeRO
torch.cuda.set_device(RANK)
torch.distributed.init_process_group("nccl")
model = layers(4).cuda()
{wrap}
fit(model, optimizer)
report(contexts=contexts())
torch.distributed.destroy_process_group()
"""
    run = train(LAYERS + source, flags=["--observe"])
    for rank in range(2):
        assert mib(run.records(rank, "memory")[-1], "weights", "gradients", "optimizer") == expected
        assert run.result(rank)["contexts"] == [rank]


def test_optimizer_state_that_comes_after_a_skipped_step_is_logged_then(train):
    source = """
model = layers(2).cuda()
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
for factor in (float("inf"), 1e-9, 1e-9, 1e-9):
    optimizer.zero_grad()
    scaler.scale(model(torch.ones(2, 1024, device="cuda")).sum() * factor).backward()
    scaler.step(optimizer), scaler.update()
"""
    records = train(LAYERS + source, ranks=1).records(0, "memory")
    assert [(record["step"], *mib(record, "optimizer")) for record in records] == [(1, 0), (2, 16)]


def test_an_error_in_the_backward_pass_shows_what_was_held_before_it_unwound(train):
    source = """
class Greedy(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: [take(100), take(2**22)])
model = layers(2).cuda()
model[1](Greedy.apply(model[0](torch.ones(2, 1024, device="cuda")))).sum().backward()
"""
    run = train(LAYERS + source, ranks=1, check=False)
    (record,) = run.records(0, "memory")
    assert mib(record, "weights", "gradients", "optimizer") == [8, 4, 0] and record["rest_bytes"] >= 100 * MIB
    assert (record["error"]["requested_bytes"], record["error"]["phase"]) == (2**42, "backward")
    assert run.records(0, "end")[0]["error"]["type"] == "OutOfMemoryError"


def test_an_error_under_torch_func_is_logged_though_the_weights_are_wrapped(train):
    source = """
model = layers(1).cuda()
model.register_forward_pre_hook(lambda *_: take(2**22))
def loss(weights): return torch.func.functional_call(model, weights, torch.ones(1024, device="cuda")).sum()
torch.func.grad(loss)(dict(model.named_parameters()))
"""
    run = train(LAYERS + source, ranks=1, check=False)
    assert run.records(0, "memory")[0]["error"]["requested_bytes"] == 2**42


@pytest.mark.parametrize(("last", "errors"), [("", [1, 2, 3]), ("take(99 * 2**20)", [1, 2, 3, 99])])
def test_of_many_errors_that_a_script_catches_only_the_first_are_logged(train, last, errors):
    source = f"""
model = layers(1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.0)
for tib in range(1, 30):
    assert "OutOfMemoryError" in error_of(take, tib * 2**20)
    fit(model, optimizer, 1)
{last}
"""
    records = train(LAYERS + source, ranks=1, check=not last).records(0, "memory")
    assert [each["error"]["requested_bytes"] >> 40 for each in records if "error" in each] == errors


@pytest.mark.parametrize(
    ("env", "context"),
    [({"SIM_CONTAINER": 1, "SIM_CONTEXT_MIB": 3000}, 3000), ({"SIM_MIG": 1}, 500), ({"SIM_AMD": 1}, None)],
    ids=["container", "MIG", "AMD"],
)
def test_the_own_context_is_no_other_process_and_without_nvml_neither_is_known(train, env, context):
    source = "model = layers(1).cuda()\nfit(model, torch.optim.SGD(model.parameters(), 0.0))"
    (record,) = train(LAYERS + source, ranks=1, env=env).records(0, "memory")
    expected = (context * MIB, 0) if context else (None, None)
    assert (record.get("context_bytes"), record.get("others_bytes")) == expected
