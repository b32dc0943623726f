"""Rule 6: an option that cannot apply is refused, and a difference from one process gets one line."""

import pytest

LOOP = """
model = mlp({layer})
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x, y in DataLoader(DATA, B):
    optimizer.zero_grad()
    ({loss}).backward()
    optimizer.step()
"""
MEAN = "F.mse_loss(model(x), y)"


def notes(run):
    found = [record["message"] for record in run.records(0, "note")]
    assert all(run.output.count(message) == 1 for message in found)
    return found


@pytest.mark.parametrize(
    ("loss", "is_sum"),
    [
        ("F.mse_loss(model(x), y, reduction='sum')", True),
        ("(model(x) - y).square().sum()", True),
        (f"{MEAN} - 0.5 * model(x).sum()", True),
        (MEAN, False),
        (f"{MEAN} + model[1].weight.square().sum() * 0.5", False),
        ("F.mse_loss(model(x), y, reduction='sum') / len(x)", False),
        ("(model(x) - y).square().sum() / (y > 0).sum()", False),
        ("(model(x) - y).square().sum(dim=1).mean()", False),
        (f"{MEAN} + 0.5 * model[0].weight.square().sum()", False),
    ],
)
def test_a_summed_loss_gets_one_line_and_a_mean_gets_none(train, loss, is_sum):
    found = notes(train(LOOP.format(layer="nn.Linear(8, 4), nn.Linear(4, 8)", loss=loss)))
    assert ["is a sum over the batch" in message for message in found] == [True] * is_sum


@pytest.mark.parametrize(("layer", "count"), [("BatchNorm1d(8)", 1), ("BatchNorm1d(8).eval()", 0)])
def test_batch_norm_gets_one_line_unless_it_is_frozen(train, layer, count):
    found = notes(train(LOOP.format(layer=f"nn.{layer}", loss=MEAN)))
    assert ["BatchNorm" in message for message in found] == [True] * count


def test_the_start_line_points_to_a_table_that_the_docs_have(train, request):
    heading = "What differs from one process"
    assert f'"{heading}" in docs/scripts.md' in train(LOOP.format(layer="", loss=MEAN)).out()
    assert f"\n## {heading}\n" in (request.config.rootpath / "docs/scripts.md").read_text()


TIME_FIRST = """
model = nn.GRU(1, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in DataLoader([x.T for x in X.split(B)], None, collate_fn=lambda x: x):
    model(x[..., None])[0].mean().backward(), optimizer.step()
"""
OPENS = "torch.distributed.init_process_group('gloo'); fit(mlp(), DataLoader(DATA, B))"
SAMPLER = "torch.utils.data.DistributedSampler(DATA, 2, WHO)"


@pytest.mark.parametrize(
    ("flags", "source"),
    [
        ("--split-batch", OPENS),
        ("--shard train.py:2", OPENS),
        ("--split-batch", f"fit(mlp(), DataLoader(DATA, B, sampler={SAMPLER}))"),
        ("--split-batch", TIME_FIRST),
        ("--ranks-per-batch 2", "fit(mlp(), DataLoader(DATA, B))"),
    ],
    ids=["own group", "own group, --shard", "own sampler", "time first", "no model parallelism"],
)
def test_an_option_that_cannot_apply_is_refused_by_name(train, flags, source):
    run = train(source, flags=flags.split(), check=False)
    assert run.code == 2 and f"harness: {flags.split()[0]} " in run.output and not run.column("step")


@pytest.mark.parametrize(("flags", "way_out"), [([], "drop_last=True"), (["--split-batch"], "--split-batch")])
def test_a_script_that_fails_on_a_batch_that_sharding_made_short_is_told_so(train, flags, way_out):
    source = LOOP.format(layer="", loss="model(x.view(16, 6)).mean()")
    run = train(source, 16, flags=flags, check=False)
    assert run.code == 1 and "had 8 samples, not 16" in run.output and way_out in run.output


def test_a_sum_that_is_divided_by_the_whole_batch_size_gets_a_line_only_if_batches_are_split(train):
    source = LOOP.format(layer="", loss="F.mse_loss(model(x), y, reduction='sum') / B")
    assert not notes(train(source, 12))
    (line,) = notes(train(source, 12, flags=["--split-batch"]))
    assert "6 samples, divided by 12" in line


def test_a_saliency_map_after_training_is_no_summed_loss(train):
    assert not notes(train(LOOP.format(layer="", loss=MEAN) + "model(X).sum().backward()", 12))
