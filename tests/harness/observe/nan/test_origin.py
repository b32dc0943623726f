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


PLAIN = """
    model = Net({how!r})
    optimizer = torch.optim.SGD(model.parameters(), {lr})
    scaler = torch.amp.GradScaler("cpu", enabled={scales})
    def main():
        for step, (x, y) in zip(range(1, {steps} + 1), (b for _ in range(9) for b in DataLoader(DATA, 4))):
            loss = F.mse_loss(model(x), y)
            {check}
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            step % 2 or torch.save(model.state_dict(), f"{{step}}.pt")
    main()
"""


def plain(how, steps=14, check="", lr=0.01, scales=False):
    return script(PLAIN.format(how=how, steps=steps, check=check, lr=lr, scales=scales))


def test_weights_that_the_step_before_has_spoiled_blame_that_steps_samples(train):
    job = train(plain("backward", check="print(end='bar', file=sys.stderr, flush=True)"), ranks=1)
    found, words = status(job), "not finite after step 10, with samples 36, 37, 38, 39"
    assert (found["nan"]["step"], found["nan"]["samples"]) == (10, [36, BAD, 38, 39])
    assert words in found["diagnosis"]["message"] and len(found["alerts"]) == 1
    (line,) = console_lines(job)
    assert words in line and line.startswith("harness: ")


def test_a_last_update_that_spoils_the_saved_weights_is_an_alert(train):
    found = status(train(plain("backward", steps=10), ranks=1))
    (alert,) = found["alerts"]
    assert "step 10 holds NaN" in alert["message"] and found["checkpoint"]["step"] == 8


@pytest.mark.parametrize("flags", [[], ["--stop-on-nan"]], ids=["no flag", "flag"])
@pytest.mark.parametrize("end", ["raise ValueError('Loss is nan')", "sys.exit('Loss is nan, stopping')"])
def test_a_scripts_own_check_keeps_the_step_and_the_samples(train, end, flags):
    job = train(plain("forward", check=f"if not loss.isfinite(): {end}"), ranks=1, flags=flags, check=False)
    found = status(job)
    assert (job.code, found["nan"]["step"], found["nan"]["samples"]) == (1, 10, [36, BAD, 38, 39])
    assert "in step 10, with samples 36, 37" in found["diagnosis"]["message"]
    assert found["diagnosis"]["module"] == ("blocks.1" if flags else None)
    assert bool(found["nan"]["saved"]) == bool(flags) and status(job, at=8)["nan"] is None


@pytest.mark.parametrize(("says", "flags"), [("Loss is nan, stopping training", []), ("", ["--stop-on-nan"])])
def test_one_ranks_own_check_that_exits_with_a_code(train, tmp_path, says, flags):
    source = plain("forward", check=f"if not loss.isfinite(): print({says!r}); sys.exit(1)")
    found = status(run(tmp_path, *flags, "--nproc", 2, train.script(tmp_path, source), check=False))
    assert (found["diagnosis"]["cause"], found["diagnosis"]["rank"]) == ("nan_loss", 1)
    assert (found["nan"]["step"], found["nan"]["ranks"], found["nan"]["samples"]) == (
        5,
        [1],
        [36, BAD, 38, 39],
    )


def test_another_error_is_no_nan(train):
    job = train(
        plain("sound", check="if step == 3: {}['key']"), ranks=1, flags=["--stop-on-nan"], check=False
    )
    assert status(job)["nan"] is None and not console_lines(job)


def test_a_scaler_that_skips_every_update_is_reported_with_its_scale_and_a_checkpoint(train):
    term = "loss = loss + (model.head.weight * (step < 5)).square().sum().sqrt()"
    source = plain("sound", 46, term, scales=True)
    job = train(source, ranks=1)
    (line,) = console_lines(job)
    found = status(job)
    scales = dict(found["nan"]["loss_scale"])
    assert "skipped 40 updates in a row, from step 5" in line and scales[7] == scales[5] / 4
    assert (found["checkpoint"]["step"], found["nan"]["samples"]) == (46, None)
    assert (
        "skipped 40 updates in a row at step 44"
        in train(source, ranks=1, flags=["--stop-on-nan"], check=False).output
    )


def test_a_loss_that_blows_up_blames_no_samples_and_spoils_the_saves_on_its_way(train):
    job = train(plain("sound", check="loss = loss * 1e9 ** min(max(step - 4, 0), 6)", lr=0), ranks=1)
    found = status(job)
    assert (found["nan"]["blow_up_step"], found["nan"]["samples"], found["checkpoint"]["step"]) == (
        5,
        None,
        4,
    )
    for text in (found["diagnosis"]["message"], *console_lines(job)):
        assert "blowing up" in text and "with samples" not in text
