"""Each rank gets its shard of the training data, and all of the evaluation data."""

# The scripts are strings, which read best unbroken.
# ruff: noqa: E501

import pytest
import torch

LOADERS = {
    "forked workers": "DataLoader(DATA, B, num_workers=2)",
    "persistent workers": "DataLoader(DATA, B, num_workers=1, persistent_workers=True)",
    "a weighted sampler": "DataLoader(DATA, B, sampler=torch.utils.data.WeightedRandomSampler(X[:, 0].abs(), 48))",
    "a subset sampler": "DataLoader(DATA, B, sampler=torch.utils.data.SubsetRandomSampler(range(8, 40)))",
    "a batch sampler": "DataLoader(DATA, batch_sampler=torch.arange(48).flip(0).view(-1, B).tolist())",
    "an iterable data set": "DataLoader(Stream(), B)",
    "an iterable that shuffles": "DataLoader(Stream(shuffle=True), B)",
    "an iterable that shuffles in a worker": "DataLoader(Stream(shuffle=True), B, num_workers=1)",
    "drop_last": "DataLoader(TensorDataset(X[:47], Y[:47]), B, drop_last=True)",
}


def fitting(loader):
    return f"random.seed(0); model = mlp(); report(model, losses=fit(model, {loader}))"


@pytest.mark.parametrize("name", LOADERS)
def test_two_ranks_read_what_one_process_does_at_twice_the_batch(compare, name):
    compare(fitting(LOADERS[name]))


def test_spawned_workers_do_too(compare):
    loader = "DataLoader(DATA, B, num_workers=1, multiprocessing_context='spawn', persistent_workers=True)"
    compare(f"if __name__ == '__main__': {fitting(loader)}")


@pytest.mark.parametrize("loader", [*LOADERS.values(), "DataLoader(DATA, B, shuffle=True)"])
def test_split_batch_repeats_the_one_process_run(compare, loader):
    run = compare(fitting(loader), split=8)
    assert "Global batch size 8," in run.out()


def test_split_batch_weighs_uneven_slices_and_a_last_batch_smaller_than_the_job(compare):
    source = "model = mlp(); fit(model, DataLoader(TensorDataset(X[:33], Y[:33]), B, True)); report(model)"
    assert "Global batch size 16," in compare(source, ranks=3, split=16).out()


@pytest.mark.parametrize("loader", ["loader", "DataLoader(range(48), 4, shuffle=True)"])
def test_shards_are_disjoint_and_reshuffled_each_epoch(train, loader):
    run = train(f"""
        model, epochs = mlp(seed=None), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = DataLoader(range(48), 4, shuffle=True)
        for epoch in range(3):
            epochs.append([])
            for rows in {loader}:
                epochs[-1] += rows.tolist()
                F.mse_loss(model(X[rows]), Y[rows]).backward()
                optimizer.step()
        report(model, epochs=epochs)
    """)
    first, second = (result["epochs"] for result in run.results())
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [list(range(48))] * 3
    assert len({frozenset(epoch) for epoch in first}) == 3
    (line,) = (line for line in run.out().splitlines() if line.startswith("harness: "))
    assert "DistributedSampler" in line and "Global batch size 8 (2 x 4)" in line
    run.assert_weights()


ORDER = """
model, order = mlp(seed=7), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def loader(seed=None): return DataLoader(range(48), 4, True, generator=seed and torch.Generator().manual_seed(seed))
for epoch in range(2):
    for batches in zip({}):
        order.append([rows.tolist() for rows in batches])
        F.mse_loss(model(X[batches[0]]), Y[batches[0]]).backward()
        optimizer.step()
report(order=order)
"""


@pytest.mark.parametrize("prelude", ["", "# A comment.\n"])
def test_the_shuffle_is_distributed_samplers_for_the_scripts_seed_whatever_its_line_numbers(train, prelude):
    run = train(prelude + ORDER.format("loader()"))
    for rank, result in enumerate(run.results()):
        sampler = torch.utils.data.DistributedSampler(range(48), 2, rank, seed=7)
        expected = [row for epoch in (0, 1) for row in sampler.set_epoch(epoch) or sampler]
        assert [row for (rows,) in result["order"] for row in rows] == expected


@pytest.mark.parametrize(
    ("loaders", "aligned"), [("loader(), loader()", False), ("loader(3), loader(3)", True)]
)
def test_zipped_loaders_shuffle_equally_only_if_their_generators_are_seeded_equally(train, loaders, aligned):
    order = train(ORDER.format(loaders)).result()["order"]
    assert all(first == second for first, second in order) == aligned
    assert order[:6] != order[6:]


def test_a_schedule_from_the_loaders_length_ends_where_it_should(compare):
    compare("""
        model, loader, val_loader = mlp(), DataLoader(DATA, B), DataLoader(DATA, 4)
        assert len(val_loader) == 12
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=2 * len(loader))
        for _ in range(2):
            for x, y in loader:
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
                schedule.step()
        report(model)
    """)


def test_an_iterator_made_above_the_model_is_sharded(compare):
    compare("""
        batches = iter(DataLoader(DATA, B))
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(6):
            x, y = next(batches)
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        report(model)
    """)


def test_a_fresh_iterator_for_each_step_gives_fresh_batches(train):
    run = train("""
        model, loader, seen = mlp(), DataLoader(range(48), 4, shuffle=True), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(8):
            seen.append(rows := next(iter(loader)))
            F.mse_loss(model(X[rows]), Y[rows]).backward()
            optimizer.step()
        report(seen=[tuple(rows.tolist()) for rows in seen])
    """)
    assert len({rows for result in run.results() for rows in result["seen"]}) == 16


EVALUATIONS = {
    "under no_grad": "with torch.no_grad():\n        for x, y in loader: seen.append(model(x))",
    "in eval mode, which it never leaves": "model.eval()\n    for x, y in loader: seen.append(model(x))",
    "with no_grad inside the loop": "for x, y in loader:\n        with torch.no_grad(): seen.append(model(x))",
    "with no sign at all": "seen += [model(x) for x, y in loader]",
    "with a backward pass to the input": """model.eval()
    for x, y in loader:
        model(x.requires_grad_()).sum().backward()
        seen.append(x.grad[:, :2])""",
}


@pytest.mark.parametrize("name", EVALUATIONS)
def test_every_rank_evaluates_on_all_the_data_in_order(train, name):
    source = f"""
model, seen, loader = mlp(), [], DataLoader(DATA, 5)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    fit(model, DataLoader(DATA, B), 1, optimizer)
    {EVALUATIONS[name]}
report(model, seen=torch.cat(seen).flatten().tolist(), batches=len(loader))
"""
    alone, together = train(source, 8, ranks=1, plain=True), train(source, 4)
    for result in together.results():
        assert result["seen"] == pytest.approx(alone.result()["seen"], abs=1e-5)
        assert result["batches"] == 10
    assert together.column("samples") == [4] * 12


def test_statistics_taken_before_training_cover_all_the_data(compare):
    compare("""
        loader = DataLoader(DATA, B)
        total = sum(x.sum(dim=0) for x, _ in loader)
        assert torch.allclose(total, X.sum(dim=0), atol=1e-4)
        model = mlp()
        report(model, losses=fit(model, loader))
    """)


@pytest.mark.parametrize("loader", ["DataLoader(DATA, 5)", "DataLoader(Stream(), 5)"])
def test_a_pass_whose_use_is_in_doubt_stays_whole_and_in_order(train, loader):
    run = train(f"""
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(model, DataLoader(DATA, B), 1, optimizer)
        batches = list({loader})
        report(seen=torch.cat([x[:, 0] for x, _ in batches]).tolist(), all=X[:, 0].tolist())
    """)
    assert all(result["seen"] == result["all"] for result in run.results())


def test_an_epoch_wrongly_taken_for_evaluation_is_corrected_with_a_message(train):
    run = train("""
        model, seen = mlp().eval(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            batches = iter(DataLoader(range(48), 4))
            while (rows := next(batches, None)) is not None:
                seen.append(rows.tolist())
                F.mse_loss(model(X[rows]), Y[rows]).backward()
                optimizer.step()
        report(model, seen=seen)
    """)
    first, second = (result["seen"] for result in run.results())
    assert first[0] == second[0] and first[1] != second[1] and len(first) == 7 + 6
    assert "proved to train only at its first step" in run.out()


@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(TensorDataset(X[RANK::2], Y[RANK::2]), 4)",
        "DataLoader(DATA, 4, sampler=list(range(RANK, 48, 2)))",
        "DataLoader(DATA, 4, sampler=torch.utils.data.DistributedSampler(DATA, 2, RANK, shuffle=False))",
        "DataLoader(Own(), 4)",
    ],
)
def test_data_that_the_script_shards_itself_is_not_sharded_twice(train, loader):
    own = "class Own(Stream):\n    def __iter__(self): return (DATA[i] for i in range(RANK, 48, 2))\n"
    alone = train(fitting("DataLoader(DATA, 8)"), ranks=1, plain=True)
    train(own + fitting(loader)).assert_weights(alone)


def test_ranks_agree_on_an_unseeded_split_before_training_and_during_it(train):
    run = train("""
        from torch.utils.data import random_split
        before = random_split(DATA, [40, 8])[0]
        fit(mlp(nn.Dropout(), seed=None), DataLoader(before, B, shuffle=True))
        report(splits=[before.indices, random_split(DATA, [40, 8])[0].indices])
    """)
    assert run.result(0) == run.result(1)


def test_a_ragged_last_batch_is_padded_so_that_no_rank_waits(train):
    run = train(fitting("DataLoader(TensorDataset(X[:41], Y[:41]), 4)"))
    assert run.column("samples", 0) == run.column("samples", 1) == [4, 4, 4, 4, 4, 1] * 2
    run.assert_weights()


def test_too_little_data_for_a_batch_on_each_rank_is_refused(train):
    run = train(fitting("DataLoader(DATA, 32, drop_last=True)"), check=False)
    assert run.code == 2 and "does not fill one batch" in run.output


WITHOUT_LOADER = """
random.seed(1337); np.random.seed(1337)
own, own_numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)
seen = []
for fold in range(2):
    model = mlp(nn.Dropout(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(10):
        rows = torch.as_tensor({})
        seen.append(rows.tolist())
        optimizer.zero_grad()
        F.mse_loss(model(X[rows]), Y[rows]).backward()
        optimizer.step()
report(model, seen=seen)
"""


@pytest.mark.parametrize(
    ("draw", "repeated"),
    [
        ("torch.randint(48, (4,))", 2),
        ("np.random.randint(48, size=4)", 4),
        ("random.sample(range(48), 4)", 4),
        ("torch.randint(48, (4,), generator=own)", 2),
        ("own_numpy.integers(48, size=4)", 2),
    ],
)
def test_a_seeded_script_with_no_loader_draws_other_batches_on_each_rank(train, draw, repeated):
    run = train(WITHOUT_LOADER.format(draw))
    first, second = (result["seen"] for result in run.results())
    assert sum(a == b for a, b in zip(first, second, strict=True)) == repeated
    run.assert_weights()


def test_a_script_that_feeds_every_rank_the_same_batches_is_stopped(train):
    run = train(WITHOUT_LOADER.format("range(step, step + 4)"), check=False)
    assert run.code == 2 and "same batches" in run.output and "DataLoader" in run.output


def test_split_batch_with_no_loader_is_refused(train):
    run = train(WITHOUT_LOADER.format("torch.randint(48, (4,))"), flags=["--split-batch"], check=False)
    assert run.code == 2 and "reads from none" in run.output
