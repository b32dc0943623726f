"""No decision of the script's leaves a rank hanging or drifting, and any drift that remains stops the job."""

import pytest
import torch

LOOP = """
model = {model}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
for step, (x, y) in enumerate(DataLoader(DATA, B)):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    own = loss.item()
    loss.backward()
    optimizer.step()
    {line}
torch.save(model.state_dict(), "final.pt")
report(model, step=step, buffers=list(model.buffers()))
"""


def loop(line, model="mlp()"):
    return LOOP.format(line=line, model=model)


def test_a_break_on_the_loss_ends_all_ranks_where_one_process_would(compare):
    assert 0 < compare(loop("if step and loss.item() < 2.2: break")).result()["step"] < 5


def test_plateau_schedules_on_the_loss_match_one_process(compare):
    assert len(set(compare(loop("plateau.step(loss.item())")).column("lr"))) > 1


def test_plateau_schedules_on_a_ranks_own_score_do_not_drift(train):
    run = train(loop("plateau.step(own if RANK else step)"))
    assert run.column("lr", 0) == run.column("lr", 1) and len(set(run.column("lr"))) > 1
    run.assert_weights()


@pytest.mark.parametrize(("leaver", "steps"), [(0, 3), (1, 6)])
def test_when_one_rank_stops_early_rank_0_runs_its_script_to_the_end_and_saves(train, leaver, steps):
    run = train(loop(f"if RANK == {leaver} and step == 2: break"))
    assert run.column("step", 0) == list(range(1, steps + 1)) and run.column("step", 1) == [1, 2, 3]
    assert "another rank's script has ended" in run.out(1 - leaver)
    saved = list(torch.load(run.folder / "final.pt").values())
    torch.testing.assert_close(saved, run.result(0)["weights"])


@pytest.mark.parametrize("step", [2, 5])
def test_weights_that_drift_apart_stop_the_job_even_at_the_last_step(train, step):
    run = train(loop(f"if step == {step}: model[2].bias.data += x[0, 0]"), check=False)
    assert run.code == 2 and "weights differ" in run.output and "2.bias" in run.output


def test_ranks_that_freeze_different_layers_are_refused(train):
    run = train(loop("if step == 2 and RANK: model[0].requires_grad_(False)"), check=False)
    assert run.code == 2 and "no longer train the same parameters" in run.output


def test_ranks_that_build_different_models_are_refused(train):
    run = train(loop("pass", "mlp(*[nn.Linear(8, 8)] * RANK)"), check=False)
    assert run.code == 2 and "different parameters" in run.output


def test_batch_norms_buffers_agree_and_cover_all_ranks_data(train):
    source = loop("pass", "nn.Sequential(nn.BatchNorm1d(6), mlp())")
    alone, (first, second) = train(source, 8, ranks=1, plain=True), train(source).results()
    torch.testing.assert_close(first["buffers"], second["buffers"], rtol=0, atol=0)
    torch.testing.assert_close(first["buffers"][0], alone.result()["buffers"][0])


def test_other_buffers_that_move_follow_rank_0(train):
    codebook = """
class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(8))
    def forward(self, x):
        self.seen = self.seen + x.detach().mean(dim=0)
        return x
"""
    first, second = train(codebook + loop("pass", "mlp(Codebook())")).results()
    assert first["buffers"][0].any() and first["buffers"][0].equal(second["buffers"][0])


BARE_TENSORS = """
w = torch.zeros(6, 2, requires_grad=True)
for step in range(5):
    F.mse_loss(X @ w, Y).backward()
    w.data -= 0.1 * w.grad
"""


def test_bare_tensors_updated_by_hand_are_refused_with_the_way_out(train):
    run = train(BARE_TENSORS, check=False)
    assert run.code == 2 and "train.py:5" in run.output and "torch.optim" in run.output


def test_on_one_rank_they_log_a_step_for_each_backward(train):
    assert train(BARE_TENSORS, ranks=1).column("step") == [1, 2, 3, 4, 5]


def test_an_optimizer_over_one_ranks_inputs_is_refused(train):
    run = train(loop("torch.optim.SGD([x.clone().requires_grad_()])"), check=False)
    assert run.code == 2 and "gradients of different samples" in run.output
