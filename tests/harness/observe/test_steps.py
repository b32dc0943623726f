"""What the `step` record says, with no edit to the script."""

from statistics import median

import pytest

LM = """
model = Lm()
{setup}
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
norms = []
for rows in {batches}:
    with torch.no_grad():
        model(TEXT[:, :-1], TEXT[:, 1:])
    {call}.backward()
    norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
    optimizer.step()
report(norms=norms)
"""


@pytest.mark.parametrize(
    ("setup", "call"),
    [
        ("", "model(rows[:, :-1], rows[:, 1:])"),
        ("", "model(inputs=rows[:, :-1], targets=rows[:, 1:])"),
        ("model.eval()", "model(rows[:, :-1], rows[:, 1:])"),
        ("", "model.head(model.words(rows[:, :-1])).mean()"),
        ("model = torch.compile(model, fullgraph=True, backend='eager')", "model(rows[:, :-1], rows[:, 1:])"),
    ],
)
@pytest.mark.parametrize("batches", ["loader", "TEXT.split(4)"])
def test_tokens_are_those_that_enter_the_model_in_training(train, setup, call, batches):
    run = train("loader = DataLoader(TEXT, 4)" + LM.format(setup=setup, call=call, batches=batches), ranks=1)
    assert (run.column("tokens"), run.column("samples")) == ([32] * 12, [4] * 12)
    assert run.column("lr") == [0.01] * 12 and run.column("grad_norm") == run.result()["norms"]
    assert run.column("vram_bytes") == run.column("wait_s") == [None] * 12
    assert run.info()["device"] == "cpu"


def test_every_call_of_the_model_before_one_backward_counts(train):
    call = "(model(rows[:, :-1], rows[:, 1:]) - model(rows[:, 1:], rows[:, :-1]))"
    assert (
        train(LM.format(setup="", call=call, batches="TEXT.split(4)"), ranks=1).column("tokens") == [64] * 12
    )


def test_a_model_that_takes_no_tokens_logs_none(train):
    run = train("fit(mlp(), DataLoader(DATA, 20), 1)", ranks=1)
    assert (run.column("tokens"), run.column("samples")) == ([None] * 3, [20, 20, 8])


@pytest.mark.parametrize(
    "scaled", ["loss / 4", "loss * 0.25", "loss.div_(4)", "scaler.scale(loss / 4)", "scaler.scale(loss) / 4"]
)
def test_an_accumulated_loss_is_the_mean_of_its_parts(train, scaled):
    source = f"""
        model, scaler, losses = mlp(), torch.amp.GradScaler("cpu"), []
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for i, (x, y) in enumerate(DataLoader(DATA, 4)):
            loss = F.mse_loss(model(x), y)
            losses.append(loss.item())
            ({scaled}).backward()
            if i % 4 == 3:
                optimizer.step()
        report(losses=torch.tensor(losses).view(3, 4).mean(dim=1).tolist())
    """
    run = train(source, ranks=1)
    assert run.column("loss") == pytest.approx(run.result()["losses"]) and run.column("samples") == [16] * 3


@pytest.mark.parametrize(
    ("loops", "total"),
    [
        ("for epoch in range(1, E + 1):\n  for i, batch in enumerate(loader): step()", 18),
        ("for i in range(2 * E): step()", 6),
        ("for i in range(E):\n  step()\n  if i > 5: break", None),
        ("for i in range(E):\n  if i % 2 == 0: step()", None),
        ("while E: step(); E -= 1", None),
    ],
)
def test_the_total_is_logged_only_where_the_loops_make_it_certain(train, loops, total):
    run = train(f"""
E, model, loader = 3, mlp(), DataLoader(DATA, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    model(torch.randn(4, 6)).mean().backward()
    optimizer.step()
{loops}
""")
    assert run.info().get("total_steps") == total
    assert total in (None, len(run.column("step")))


def test_the_step_goes_on_from_a_restored_optimizers(train, tmp_path):
    source = """
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        if os.path.exists("optimizer.pt"):
            optimizer.load_state_dict(torch.load("optimizer.pt"))
        fit(model, DataLoader(DATA, 8), 1, optimizer)
        torch.save(optimizer.state_dict(), "optimizer.pt")
    """
    train(source, folder=tmp_path)
    assert train(source, folder=tmp_path).column("step", 1) == [1, 2, 3, 4, 5, 6]


def test_a_trial_backward_before_the_optimizer_is_not_counted(train):
    run = train("model = mlp(); model(X).sum().backward(); fit(model, DataLoader(DATA, 8), 1)")
    assert run.column("step")[-1] == 3


OWN_DDP = "torch.distributed.init_process_group('gloo'); model = nn.parallel.DistributedDataParallel(model)"
DELAY_S = 0.06


@pytest.mark.parametrize("wrap", ["", OWN_DDP], ids=["harness", "DDP"])
@pytest.mark.parametrize(
    ("cause", "slow", "extra"), [("data", 0, "nn.BatchNorm1d(8)"), ("compute", 1, "nn.Identity()")]
)
def test_the_slow_rank_is_the_one_that_waits_least(train, wrap, cause, slow, extra):
    run = train(f"""
def delay(cause):
    time.sleep({DELAY_S} * (cause == {cause!r} and RANK == {slow}))
model = mlp({extra})
model[0].register_forward_hook(lambda *_: delay("compute"))
{wrap}
def collate(rows):
    delay("data")
    return torch.utils.data.default_collate(rows)
fit(model, DataLoader(DATA, 4, collate_fn=collate))
""")

    def lead(name):
        return median(a - b for a, b in zip(run.column(name, slow), run.column(name, 1 - slow), strict=True))

    assert lead("wait_s") < -DELAY_S / 2
    assert (lead("data_s") > DELAY_S / 2) == (cause == "data")
    assert median(run.column("step_s", 1 - slow)) > DELAY_S / 2


def test_evaluation_and_saving_show_as_work_in_their_own_phase(train):
    train("""
        from harness.observe.recorder import current
        model, progress = mlp(), current.progress
        fit(model, DataLoader(DATA, 8), 1)
        with torch.no_grad():
            for x in X:
                before = progress.work
                model(x)
                assert progress.work > before and progress.phase == "eval"
        class Witness:
            def __reduce__(self):
                return str, (progress.phase,)
        torch.save(Witness(), "phase.pt")
        assert torch.load("phase.pt", weights_only=False) == "checkpoint"
    """)


def test_torch_compile_leaves_the_observer_out_of_a_compiled_step(train):
    source = """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        @torch.compile(backend="eager")
        def step(x, y):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        for x, y in DataLoader(DATA, 16):
            step(x, y)
    """
    run = train(source, ranks=1)
    assert run.column("step") == [1, 2, 3]
    assert "Dynamo does not know" not in run.out() and "harness/" not in run.out()


def test_a_librarys_step_that_only_creates_the_optimizers_state_is_not_logged(train):
    source = """
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters())
        get_optimizer_state_dict(model, optimizer)
        report(losses=fit(model, [(X, Y)], optimizer=optimizer))
    """
    run = train(source, ranks=1)
    assert run.column("step") == [1, 2] and run.column("loss") == pytest.approx(run.result()["losses"])


def test_a_script_with_no_module_no_loader_and_no_backward_has_its_steps_logged(train):
    source = """
        weight = torch.ones(6, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(3):
            (weight.grad,) = torch.autograd.grad((X @ weight).square().mean(), weight)
            optimizer.step()
    """
    assert train(source, ranks=1).column("step") == [1, 2, 3]
