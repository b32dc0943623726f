"""With no flag: the step, the rank and the samples of the first NaN, and the job's one line."""

import pytest

from tests.harness.jobs import run
from tests.harness.nans import BAD, console_lines, script, status

# Each row carries its index, so that the script can say which samples it has really trained on.
INDEXED = """
    data = TensorDataset(X, Y, torch.arange(48))
    model, seen = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    {setup}
    for epoch in range(2):
        for number, (x, y, index) in enumerate(loader):
            if {skip}:
                continue
            loss = F.mse_loss(model(x if epoch else x.clamp(max=6)), y)
            seen += [index.tolist()] * (BAD in index and epoch)
            (loss / {passes}).backward()
            if (number + 1) % {passes} == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    report(seen=seen, random=torch.rand(1).item())
"""
OWN_DDP = (
    "dist.init_process_group('gloo'); model = DDP(model); "
    "loader = DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data))"
)


def indexed(setup, passes=1, skip=False):
    return script(INDEXED.format(setup=setup, passes=passes, skip=skip))


@pytest.mark.parametrize(
    ("source", "ranks", "flags"),
    [
        (indexed("loader = DataLoader(data, 4, shuffle=True)"), 1, []),
        (indexed("loader = DataLoader(data, 4, shuffle=True)"), 3, []),
        (indexed("loader = DataLoader(data, 4, shuffle=True)"), 2, ["--log-every", "5"]),
        (indexed("loader = DataLoader(data, 8, shuffle=True)"), 2, ["--split-batch"]),
        (indexed("loader = DataLoader(data, 4, True, num_workers=2, persistent_workers=True)"), 2, []),
        (indexed("loader = DataLoader(data, 4, True, num_workers=2, in_order=False)"), 1, []),
        (indexed("loader = DataLoader(data, 4, shuffle=True)", passes=3), 2, []),
        (indexed("loader = DataLoader(data, 4)", skip="number in (1, 2)"), 1, ["--observe"]),
        (indexed(OWN_DDP), 2, ["--observe"]),
    ],
    ids=["alone", "sharded", "log-every", "split", "workers", "any order", "accumulated", "skips", "DDP"],
)
def test_it_names_the_rank_and_the_samples_that_the_script_trained_on(train, source, ranks, flags):
    job = train(source, ranks=ranks, flags=flags)
    ((rank, (samples,)),) = [(rank, each["seen"]) for rank, each in enumerate(job.results()) if each["seen"]]
    step = next(record["step"] for record in job.records(rank, "step") if record["loss"] == "nan")
    found = status(job)
    assert (found["nan"]["step"], found["nan"]["ranks"], found["nan"]["samples"]) == (step, [rank], samples)
    assert [each for each, _ in found["nan"]["grad_norm"]] == list(range(max(step - 8, 1), step + 1))
    (alert,) = (alert for alert in found["alerts"] if alert["kind"] == "nan_loss")
    assert (alert["step"], alert["rank"]) == (step, rank if ranks > 1 else None)
    assert f"with samples {samples[0]}, {samples[1]}" in alert["message"]
    assert status(job, at=step - 1)["nan"] is None
    assert status(job, at=step)["nan"]["samples"] == samples


def test_it_draws_none_of_the_samplers_random_numbers(train):
    source = indexed("loader = DataLoader(data, 4, shuffle=True)")
    assert train(source, ranks=1, flags=["--observe"]).result() == train(source, ranks=1, plain=True).result()


@pytest.mark.parametrize(
    "loop",
    [
        "for x, y in DataLoader(Stream(), 4):",
        "for x, y in ((x + 0, y) for number, (x, y) in enumerate(DataLoader(DATA, 4)) if number):",
    ],
    ids=["a stream", "a skipped batch and copies"],
)
def test_samples_that_are_not_certain_are_unknown(train, loop):
    source = f"""
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        {loop}
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    job = train(script(source), ranks=1)
    assert status(job)["nan"]["samples"] is None
    assert "with samples" not in console_lines(job)[0]


def test_a_nan_that_begins_in_averaged_gradients_blames_no_rank(train):
    job = train(indexed("model.blocks[1].how = 'backward'; loader = DataLoader(data, 4)"))
    found = status(job)
    assert (found["nan"]["step"], found["nan"]["ranks"], found["nan"]["samples"]) == (11, [], None)
    assert found["alerts"][-1]["message"].endswith("at step 12, after the gradient norm at step 11.")
    (line,) = console_lines(job)
    assert "the gradient norm is nan at step 11; see" in line


SCALED = """
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, 25):
        loss = F.mse_loss(model(X[:8]), Y[:8]) * (float("nan") if step in {bad} else 1)
        optimizer.zero_grad()
        scaler.scale(loss / 4).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
"""


def test_a_loss_that_stays_nan_under_a_scaler_is_reported_with_the_scale(train):
    job = train(script(SCALED.format(bad="(10, *range(15, 25))")), ranks=1)
    (line,) = console_lines(job)
    assert "the loss is nan at step 15" in line
    found = status(job)
    scales = dict(found["nan"]["loss_scale"])
    assert scales[11] == scales[10] / 2 and "loss scale, steps 10 to 15" in str(found["diagnosis"])


def test_the_launchers_console_gets_one_line_from_the_rank_that_had_it_first(train, tmp_path):
    source = script("fit(Net(), DataLoader(DATA, 4))")
    job = run(tmp_path, "--nproc", 2, train.script(tmp_path, source))
    (line,) = console_lines(job)
    assert "the loss is nan at step 5 on rank 1" in line and f"samples 36, {BAD}, 38, 39;" in line
    diagnosis = status(job)["diagnosis"]
    assert (diagnosis["cause"], diagnosis["rank"], diagnosis["module"]) == ("nan_loss", 1, None)
