"""On a GPU, finding a NaN waits for nothing, and `--stop-on-nan` waits once a step."""

import pytest
import torch

from tests.harness.nans import BAD, script, status

FLAG = ["--stop-on-nan"]
LOOP = """
    device = torch.device("cuda")
    model = Net({how!r}).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler, counts = torch.amp.GradScaler(enabled={scales}), []
    for step, (x, y) in enumerate(DataLoader(DATA, 4, pin_memory=True), 1):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.mse_loss(model(x.to(device, non_blocking=True)), y.to(device, non_blocking=True))
        scaler.scale(loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        counts.append(SIMULATED and synchronizations())
        if {saves}:
            torch.save(model.state_dict(), f"{{step}}.pt")
    report(model.cpu(), waits=counts[-1] - counts[1], steps=len(counts) - 2)
"""


def loop(how, scales=False, saves=False):
    return script(LOOP.format(how=how, scales=scales, saves=saves))


def test_with_no_flag_the_origin_and_the_checkpoint_are_found(train):
    job = train(loop("forward", saves=True))
    found = status(job)
    assert (found["nan"]["step"], found["nan"]["ranks"], found["nan"]["samples"]) == (
        5,
        [1],
        [36, BAD, 38, 39],
    )
    assert found["checkpoint"]["step"] == 4
    assert [each["finite"] for each in job.records(0, "checkpoint")] == [True] * 4 + [False] * 2


def test_a_nan_and_a_save_add_no_synchronisation(train, gpus):
    gpus.need_simulator("a count of synchronisations")
    observed, plain = (train(loop("forward", saves=True), ranks=1, plain=each) for each in (False, True))
    assert observed.result()["waits"] == plain.result()["waits"]


@pytest.mark.parametrize(("ranks", "scales", "added"), [(1, False, 1), (2, False, 1), (1, True, 0)])
def test_the_flag_waits_once_a_step_and_changes_no_number(train, gpus, ranks, scales, added):
    with_flag, without = (train(loop("sound", scales), ranks=ranks, flags=flags) for flags in (FLAG, []))
    assert with_flag.column("loss") == without.column("loss")
    with_flag.assert_weights(without, tolerance=0)
    if gpus.simulated:
        assert with_flag.result()["waits"] - without.result()["waits"] == added * without.result()["steps"]


@pytest.mark.parametrize("how", ["forward", "backward"])
def test_the_flag_names_the_module_and_saves_a_file_that_needs_no_gpu(train, how):
    job = train(loop(how), flags=FLAG, check=False)
    found = status(job)
    assert (job.code, found["diagnosis"]["rank"], found["diagnosis"]["module"]) == (3, 1, "blocks.1"), (
        job.output
    )
    saved = torch.load(found["nan"]["saved"])
    assert saved["autocast"] == {"cuda": torch.bfloat16} and saved["args"][0].is_cpu


def test_the_gpus_random_state_is_that_of_the_step(train):
    source = """
        class Chance(nn.Module):
            def forward(self, kept): return kept / ((kept != 0).sum() > 10)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), Chance(), nn.Linear(8, 2)).cuda()
        fit(model, [(X[:4].cuda(), Y[:4].cuda())], 1000, torch.optim.SGD(model.parameters(), 0))
    """
    assert status(train(source, ranks=1, flags=FLAG, check=False))["diagnosis"]["module"] == "2"


def test_fsdp_stops_on_all_ranks(train):
    source = """
        from torch.distributed.fsdp import FullyShardedDataParallel
        dist.init_process_group("nccl")
        torch.cuda.set_device(RANK)
        model = FullyShardedDataParallel(Net().cuda())
        fit(model, [(X[n : n + 4].cuda(), Y[n : n + 4].cuda()) for n in range(4 * RANK, 48, 8)])
    """
    job = train(script(source), flags=[*FLAG, "--observe"], check=False)
    diagnosis = status(job)["diagnosis"]
    assert (job.code, diagnosis["rank"], "sharded" in diagnosis["message"]) == (3, 1, True), job.output
    assert [each["step"] for rank in range(2) for each in job.records(rank, "nonfinite")] == [5, 5]


@pytest.mark.parametrize("holds_update", [False, True])
def test_a_cuda_graph_is_captured_whole_and_stopped(train, holds_update):
    source = f"""
        model = mlp().cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x, y = X[:4].cuda(), Y[:4].cuda()
        X[BAD] = torch.nan
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            fit(model, [(x, y)], epochs=3, optimizer=optimizer)
        torch.cuda.synchronize()
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            F.mse_loss(model(x), y).backward()
            {holds_update} and optimizer.step()
        for inputs, targets in DataLoader(DATA, 4):
            x.copy_(inputs), y.copy_(targets)
            graph.replay()
            {holds_update} or optimizer.step()
    """
    job = train(script(source), ranks=1, flags=FLAG, check=False)
    found = status(job)
    assert (job.code, found["nan"]["step"], found["nan"]["samples"]) == (3, 13, [36, BAD, 38, 39]), job.output
    assert "CUDA graph" in found["diagnosis"]["message"]


@pytest.mark.parametrize("saves", [False, True])
def test_with_no_gradient_norm_both_steps_are_named_unless_a_save_tells(train, saves):
    job = train(loop("backward", saves=saves).replace("nn.utils.clip_grad_norm_", "slice"), ranks=1)
    nan, bad = status(job)["nan"], [36, BAD, 38, 39]
    expected = (10, bad, None) if saves else (11, [40, 41, 42, 43], bad)
    assert (nan["step"], nan["samples"], nan["samples_before"]) == expected
    assert "or from the update of step 10, with samples 36, 37" in job.output
