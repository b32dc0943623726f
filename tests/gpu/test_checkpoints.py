"""`harness.resume` on GPUs: their random numbers, their shards, and weights that the host has not seen."""

import pytest

from tests.harness.resuming import SHARDED, assert_same_end, failures, saved_steps, with_checkpoints

SOURCE = """
import harness
model = mlp(nn.Dropout(0.3)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
state = harness.resume(model=model, optimizer=optimizer, every=2, keep=9)
loader, draws = DataLoader(DATA, 6, shuffle=True), []
for epoch in state.epochs(2):
    for x, y in loader:
        noise = torch.rand(1, device="cuda")
        optimizer.zero_grad()
        F.mse_loss(model(x.cuda() + noise), y.cuda()).backward()
        optimizer.step()
        draws.append(noise)
        exec(os.environ.get("DO", ""))
report(weights=[weight.detach().cpu() for weight in model.parameters()], last=draws[-1].item())
"""


def test_the_gpus_random_numbers_go_on_as_they_would_have(train):
    whole = train(SOURCE)
    for step in (2, 4):
        assert_same_end(train(SOURCE, folder=with_checkpoints(whole, step)), whole, step)


@pytest.mark.slow
def test_a_new_rank_draws_its_own_numbers_on_its_gpu(train):
    source = SOURCE.replace("draws[-1]", "draws[0]")
    job = train(source, ranks=3, folder=with_checkpoints(train(source), 2))
    job.assert_weights()
    assert len({result["last"] for result in job.results()}) == 3


@pytest.mark.slow
def test_a_nan_that_is_still_queued_on_the_gpu_is_not_saved(train):
    job = train(SOURCE, env={"DO": "if len(draws) == 4: kernel(0.3); model[0].bias.data.fill_(torch.nan)"})
    assert (saved_steps(job), failures(job)[0]) == ([2], (4, "model.0.bias is not finite"))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fsdp2", "fsdp1", "fsdp1-orig", "tp", "zero"])
def test_sharded_state_resumes_on_the_same_gpus_and_on_more(train, how):
    whole = train(SHARDED, env={"HOW": how})
    assert_same_end(train(SHARDED, env={"HOW": how}, folder=with_checkpoints(whole, 2)), whole, 2)
    more = train(SHARDED, ranks=4, env={"HOW": how}, folder=with_checkpoints(whole, 2))
    assert_same_end(more, whole, 2, tolerance=1e-4)
