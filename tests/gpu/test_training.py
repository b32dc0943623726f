"""A one-GPU script trains and is logged on GPUs as it is on the CPU."""

import pytest

TRAIN = """
model = mlp().to("cuda:0")
losses = fit(model, DataLoader(TensorDataset(X.to("cuda"), Y.cuda(0)), B))
report(model.cpu(), losses=losses, gpu=torch.cuda.current_device())
"""


def test_two_ranks_with_a_gpu_each_train_the_model_of_one_process(train):
    together = train(TRAIN, 4)
    together.assert_weights(train(TRAIN, 8, ranks=1, plain=True))
    assert [result["gpu"] for result in together.results()] == [0, 1]


def test_the_default_group_uses_nccl(train):
    source = """
    total = torch.ones(1, device="cuda")
    torch.distributed.all_reduce(total)
    report(total=total.item(), backend=torch.distributed.get_backend_config())
    """
    for result in train(source).results():
        assert result["total"] == 2 and "cuda:nccl" in result["backend"]


def test_a_step_holds_the_loss_and_the_memory_in_use(train):
    run = train("held = torch.empty(2**28, dtype=torch.uint8, device='cuda')" + TRAIN, ranks=1)
    assert all(2**28 <= used < 2**29 for used in run.column("vram_bytes"))
    assert run.column("loss") == pytest.approx(run.result()["losses"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_between_checks_of_the_weights_no_step_waits_for_the_gpu(train, ranks):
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
    steps = train(source, ranks=ranks).records(0, "step")
    assert sum("loss" in step and "grad_norm" in step for step in steps) == 120


@pytest.mark.parametrize("ranks", [1, 2])
def test_adding_up_a_steps_passes_and_finding_its_batch_waits_for_no_gpu(train, ranks):
    source = """
    model, x, y, losses = mlp().cuda(), X.cuda(), Y.cuda(), []
    optimizer, count = torch.optim.SGD(model.parameters(), 0.01), torch.tensor(9.0).cuda()
    for step in range(40):
        torch.cuda.set_sync_debug_mode("error" if step > 33 else "default")
        action = model(x[:1]).argmax()
        model(torch.randn_like(x)).mean().backward()
        optimizer.zero_grad()
        halves = torch.randn_like(x[:16]).split(8)
        parts = [F.mse_loss(model(rows), y[:8], reduction="sum") / count for rows in halves]
        losses.append(sum(parts).detach())
        for part in parts:
            part.backward()
        optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    report(losses=torch.stack(losses).tolist())
    """
    run = train(source, ranks=ranks)
    assert run.column("loss") == pytest.approx(run.result()["losses"]) and run.column("samples") == [16] * 40


def test_all_ranks_load_rank_0s_best_checkpoint_onto_their_gpus(train):
    source = """
    model = mlp().cuda()
    for epoch in range(4):
        fit(model, DataLoader(TensorDataset(X.cuda(), Y.cuda()), 12), 1)
        if epoch in ([0, 1], [0, 2, 3])[RANK]:
            torch.save([epoch, model.state_dict()], "best.pt")
    epoch, weights = torch.load("best.pt")
    assert epoch == 1 and weights["0.weight"].device == model[0].weight.device
    """
    run = train(source, flags=["--script-kind", "single"])
    assert [record["step"] for record in run.records(0, "checkpoint")] == [2, 4]
    assert not run.records(1, "checkpoint")
