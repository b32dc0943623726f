"""Rule 3: ranks that fall out of step are noticed, and rank 0 runs its script to the end."""

import json

import pytest

from tests.commands import dmon  # noqa: F401

LOOP = """
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(3):
    for step, (x, y) in enumerate(DataLoader(DATA, B)):
        {before}
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        {between}
        optimizer.step()
    {after}
print("the end")
torch.save(model.state_dict(), "final.pt")
report(model)
"""


def loop(before="pass", between="pass", after="pass"):
    return LOOP.format(before=before, between=between, after=after)


@pytest.mark.parametrize("who", [0, 1])
@pytest.mark.parametrize(
    ("place", "word"), [("before", "continue"), ("before", "break"), ("between", "continue")]
)
def test_a_rank_that_skips_or_leaves_alone_stops_the_job_at_the_next_backward_pass(train, who, place, word):
    run = train(loop(**{place: f"if WHO == {who} and (epoch, step) == (0, 2): {word}"}), check=False)
    assert run.code == 2 and "out of step" in run.output
    assert max(len(run.column("step", rank)) for rank in (0, 1)) <= 3


def test_ranks_that_all_skip_the_same_batch_go_on(compare):
    compare(loop(before="if step == 2: continue"))


def test_rank_0_trains_on_alone_when_another_rank_stops_early_and_dmon_calls_that_finished(train, dmon):  # noqa: F811
    run = train(loop(after="if WHO: break"))
    assert "the end" in run.out(0) and (run.folder / "final.pt").exists()
    assert (len(run.column("step", 0)), len(run.column("step", 1))) == (18, 6)
    (note,) = run.records(0, "note")
    assert "rank 0 trains on alone" in note["message"]
    (found,) = json.loads(dmon("status", "--json", run.run_dir).out)["runs"]
    assert (found["state"], found["step"], found["diagnosis"]) == ("finished", 18, None)


UNSEEN = """
model = mlp()
for x, y in {}:
    gradients = torch.autograd.grad(F.mse_loss(model(x), y), model.parameters())
    for weight, gradient in zip(model.parameters(), gradients):
        weight.data -= 0.1 * gradient
"""


@pytest.mark.parametrize("batches", ["DataLoader(DATA, B)", "zip(X.split(B), Y.split(B))"])
def test_a_run_in_which_no_step_was_seen_is_no_success(train, batches):
    run = train(UNSEEN.format(batches), check=False)
    assert run.code == 2 and "saw no training step" in run.output


def test_a_guard_that_skips_every_split_batch_is_no_success(train):
    run = train(loop(before="if len(x) != B: continue"), 8, flags=["--split-batch"], check=False)
    assert run.code == 2 and "leave out --split-batch" in run.output


EPISODES = """
model, start = mlp(), 0
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for lengths in [(3, 2), (1, 4), (2, 2), (5, 1)]:
    optimizer.zero_grad()
    for who, length in enumerate(lengths):
        for row in range(start, start + length) if B == 8 or who == WHO else ():
            (F.mse_loss(model(X[[row]]), Y[[row]]) * 4 / B).backward()
        start += length
    {}
    optimizer.step()
report(model)
"""


def test_episodes_of_different_lengths_are_added_up_on_each_rank_and_averaged(compare):
    (note,) = compare(EPISODES.format("")).records(0, "note")
    assert "different numbers of backward passes" in note["message"]


def test_clipping_after_episodes_of_different_lengths_keeps_the_ranks_equal(train):
    train(EPISODES.format("nn.utils.clip_grad_norm_(model.parameters(), 0.1)")).assert_weights()
