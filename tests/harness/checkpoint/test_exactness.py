"""What `harness.resume` keeps exact, for each kind of loop, on the same ranks and on others."""

import pytest

from tests.harness.resuming import assert_same_end, notes, with_checkpoints

START = """
import harness
class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, row):
        return X[row] + torch.rand(1) + random.random() + np.float32(np.random.rand()), Y[row]
model = mlp(nn.Dropout(0.3))
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
state = harness.resume(model=model, optimizer=optimizer, every=1, keep=99)
def learn(x, y):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()
"""
EPOCHS = """
loader = {}
for epoch in state.epochs(3):
    for x, y in loader:
        learn(x, y)
    with torch.no_grad():
        for x, y in DataLoader(Noisy(), 12, shuffle=True):
            model(x)
"""
LOOPS = {
    "shuffled": EPOCHS.format("DataLoader(Noisy(), 4, shuffle=True)"),
    "workers": EPOCHS.format("DataLoader(Noisy(), 4, shuffle=True, num_workers=1)"),
    "generator": EPOCHS.format("DataLoader(Noisy(), 4, True, generator=torch.Generator().manual_seed(3))"),
    "weighted": EPOCHS.format(
        "DataLoader(Noisy(), 4, sampler=torch.utils.data.WeightedRandomSampler([1] * 24, 24))"
    ),
    "stream": EPOCHS.format("DataLoader(Stream(shuffle=True), 8)"),
    "no loader": """
for step in state.steps(9):
    learn(*DATA[torch.randint(48, (4,))])
""",
    "no loader, numpy": """
for step in state.steps(9):
    learn(*DATA[np.random.randint(48, size=4) // random.randint(1, 2)])
""",
    "accumulation": """
batches = iter(DataLoader(torch.utils.data.ConcatDataset([Noisy()] * 9), 4, shuffle=True))
for step in state.steps(9):
    for _ in range(3):
        x, y = next(batches)
        F.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    "seeded by step": """
for step in state.steps(9):
    torch.manual_seed(step)
    learn(*DATA[torch.randint(48, (4,))])
""",
    "first batch": """
loader = DataLoader(Noisy(), 4, shuffle=True)
for step in state.steps(9):
    learn(*next(iter(loader)))
""",
    "endless": """
def endless(loader):
    while True:
        yield from loader
batches = endless(DataLoader(Noisy(), 4, shuffle=True))
for step in state.steps(9):
    learn(*next(batches))
""",
}
ROWS = """
import harness
model = mlp(nn.Dropout(0.3))
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
state = harness.resume(model=model, optimizer=optimizer, every=1, keep=99, extra={"rank": RANK})
loader, seen, draws = DataLoader(range(48), B, shuffle=True), [[], []], []
for epoch in state.epochs(2):
    for rows in loader:
        fit(model, [DATA[rows]], 1, optimizer)
        seen[epoch].append(rows.tolist())
        draws.append(torch.rand(1).item())
report(model, seen=seen, draws=draws, extra=state.extra, between=torch.rand(1).item())
"""


def cases():
    for name in LOOPS:
        for ranks in (1, 2):
            is_quick = (name, ranks) == ("shuffled", 2)
            yield pytest.param(name, ranks, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("loop", "ranks"), list(cases()))
def test_from_the_first_step_an_epochs_end_and_its_middle_it_ends_bit_for_bit_the_same(train, loop, ranks):
    source, options = START + LOOPS[loop] + "report(model)", {"ranks": ranks, "flags": ["--seed", 1]}
    whole = train(source, **options)
    for step in (1, 6 // ranks, 8):
        assert_same_end(train(source, folder=with_checkpoints(whole, step), **options), whole, step)


def rows_of(job, epoch, steps=None):
    return [row for result in job.results() for rows in result["seen"][epoch][:steps] for row in rows]


@pytest.mark.parametrize(
    ("before", "after"),
    [(3, 2), *(pytest.param(*c, marks=pytest.mark.slow) for c in [(2, 3), (2, 1), (1, 2)])],
)
def test_on_other_ranks_the_epoch_goes_on_with_the_samples_that_were_left(train, before, after):
    whole = train(ROWS, 2, ranks=before)
    job = train(ROWS, 2, ranks=after, folder=with_checkpoints(whole, 6))
    assert job.column("step")[0] == 7 and f"went from {before} to {after}" in notes(job)
    assert sorted(rows_of(whole, 0, 6) + rows_of(job, 0)) == sorted(rows_of(job, 1)) == list(range(48))
    job.assert_weights()
    assert len({result["draws"][0] for result in job.results()}) == after
    assert len({result["between"] for result in job.results()}) == 1
    assert [result["extra"]["rank"] for result in job.results()] == [r * (r < before) for r in range(after)]


@pytest.mark.slow
def test_a_place_between_two_of_the_new_batches_repeats_samples_and_leaves_none_out(train):
    whole = train(ROWS, 2, ranks=3)
    job = train(ROWS, 2, folder=with_checkpoints(whole, 1))
    assert set(rows_of(whole, 0, 1) + rows_of(job, 0)) == set(range(48))
    assert len(rows_of(job, 0)) == 48 - 4


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 1), (1, 2)])
def test_with_split_batch_other_ranks_train_the_same_model(train, before, after):
    source, flags = (
        ROWS.replace("nn.Dropout(0.3)", ""),
        ["--split-batch"],
    )
    whole = train(source, 12, ranks=before, flags=flags)
    train(source, 12, ranks=after, flags=flags, folder=with_checkpoints(whole, 2)).assert_weights(whole)
