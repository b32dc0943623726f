"""A step's `loss` and `samples` are what the optimizer's step was computed from."""

from textwrap import indent

import pytest

# The body sets `loss` to what the step should log.
LOOP = """
model, other, losses = mlp(), mlp(seed=1), []
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scaler, held_out = torch.amp.GradScaler("cpu"), iter(DataLoader(X.repeat(9, 1), 5))
def mse(x, y, **options):
    return F.mse_loss(model(x), y, **options)
def back(loss):
    own = loss.item()
    loss.backward()
    return own
{setup}
for i, (x, y) in enumerate({batches}):
    optimizer.zero_grad()
{body}
    optimizer.step()
    losses.append(float(loss))
report(losses=losses)
"""
LOADER, SLICES = "DataLoader(DATA, 20)", "zip(X.split(20), Y.split(20))"
both_sources = pytest.mark.parametrize("batches", [LOADER, SLICES], ids=["loader", "slices"])

PASSES = {
    "real and fake": "real = back(mse(x, y))\nloss = real + back(mse(-x, y))",
    "weighted terms": "loss = back(mse(x, y))\nloss += back(0.1 * mse(-x, y))",
    "halves": "loss = back(mse(x, y) / 2)\nloss += back(mse(-x, y) / 2)",
    "forward first": "a, b = mse(x, y), mse(-x, y)\nloss = back(a)\nloss += back(b)",
    "weight penalty": "loss = back(mse(x, y))\nloss += back(model[0].weight.abs().mean())",
    "penalty in some steps": "loss = back(mse(x, y))\nif i == 1: loss += back(mse(-x, y))",
    "one graph": "terms = (model(x) - y).square().mean(0)\nloss = terms.sum().item()\n"
    "for term in terms: term.backward(retain_graph=True)",
    "scaled": "a, b = mse(x, y) / 9, mse(-x, y)\nloss = (a + b).item()\n"
    "scaler.scale(a).backward()\nscaler.scale(b).backward()\nscaler.unscale_(optimizer), scaler.update()",
    "sharpness-aware": "back(mse(x, y))\noptimizer.zero_grad()\nloss = back(2 * mse(x, y))",
    "sums of slices": "loss = sum(back(mse(*part, reduction='sum')) for part in zip(x.split(6), y.split(6)))",
    "sums over the batch": "loss = sum(back((model(part) ** 2).sum() / len(x)) for part in x.split(6))",
    "weighted slices": "loss = sum(back(model(p).square().mean() * (len(p) / len(x))) for p in x.split(6))",
    "two terms of slices": "loss = 0\nfor a, b in zip(x.chunk(2), y.chunk(2)):\n"
    "    loss += back(mse(a, b) / 2)\n    loss += back(mse(-a, b) / 2)",
    "attack": "x.requires_grad_()\nback(mse(x, y))\nmodel.zero_grad()\n"
    "loss = back(mse(x.detach() + x.grad.sign(), y))",
    "another model is cleared": "loss = back(mse(x, y))\nother.zero_grad()\nloss += back(mse(-x, y))",
}


def script(body, batches=LOADER, setup=""):
    return LOOP.format(body=indent(body, "    "), batches=batches, setup=setup)


@both_sources
@pytest.mark.parametrize("body", PASSES.values(), ids=PASSES)
def test_the_loss_is_what_the_backward_passes_add_up_to(train, body, batches):
    run = train(script(body, batches), ranks=1)
    assert run.column("loss") == pytest.approx(run.result()["losses"], rel=1e-5)
    assert "probe failed" not in run.out() and (batches != LOADER or run.column("samples") == [20, 20, 8])


def test_terms_in_a_loop_over_one_batch_add_up(train):
    run = train(script("loss = sum(back(mse(sign * x, y)) for sign in (1, -1))"), ranks=1)
    assert run.column("loss") == pytest.approx(run.result()["losses"])


def test_halved_terms_are_not_taken_for_accumulation(train):
    run = train(script("loss = back(mse(x, y) / 2)\nif i < 2: loss += back(mse(-x, y) / 2)"), ranks=1)
    assert run.column("loss") == pytest.approx(run.result()["losses"])


def test_the_terms_and_batches_of_two_loaders_add_up(train):
    run = train(script("loss = back(mse(x, y))\nloss += back(model(next(held_out)).mean())"), ranks=1)
    assert run.column("loss") == pytest.approx(run.result()["losses"])
    assert run.column("samples") == [25, 25, 13]


def test_a_line_search_logs_the_loss_that_it_started_from(train):
    source = """
        model = mlp()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)
        def closure():
            optimizer.zero_grad()
            (loss := F.mse_loss(model(X), Y)).backward()
            return loss
        report(losses=[optimizer.step(closure).item() for _ in range(3)])
    """
    run = train(source, ranks=1)
    assert run.column("loss") == run.result()["losses"] and run.column("samples") == [48] * 3


def test_undivided_micro_batches_with_no_loader_are_averaged(train):
    body = "loss = np.mean([back(mse(*part)) for part in zip(x.chunk(2), y.chunk(2))])"
    run = train(script(body, SLICES), ranks=1)
    assert run.column("loss") == pytest.approx(run.result()["losses"])


@pytest.mark.parametrize("divisor", [1, 5])
def test_a_short_last_step_logs_the_mean_of_its_micro_batches(train, divisor):
    source = f"""
        model, losses = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for i, (x, y) in enumerate(DataLoader(DATA, 4), 1):
            losses.append((loss := F.mse_loss(model(x), y)).item())
            (loss / {divisor}).backward()
            if i in (5, 10, 12):
                optimizer.step(), optimizer.zero_grad()
        report(losses=[part.mean().item() for part in torch.tensor(losses).split(5)])
    """
    run = train(source, ranks=1)
    assert run.column("loss") == pytest.approx(run.result()["losses"])
    assert run.column("samples") == [20, 20, 8]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gan_logs_the_critics_whole_loss_and_the_generators_beside_it(train, ranks):
    source = """
        critic, generator, losses = mlp(), nn.Linear(3, 6), []
        first, second = (torch.optim.Adam(each.parameters()) for each in (critic, generator))
        for real in DataLoader(X, 8):
            critic.zero_grad()
            own = [(loss := F.softplus(-critic(real)).mean()).item()]
            loss.backward()
            fake = generator(torch.randn(8, 3))
            own.append((loss := F.softplus(critic(fake.detach())).mean()).item())
            loss.backward()
            first.step()
            generator.zero_grad()
            losses.append([sum(own), (loss := F.softplus(-critic(fake)).mean()).item()])
            loss.backward()
            second.step()
        report(losses=losses)
    """
    run = train(source, ranks=ranks)
    critic, generator = zip(*run.result()["losses"], strict=True)
    assert run.column("loss") == pytest.approx(critic) and run.column("samples") == [8] * (6 // ranks)
    assert [each["metrics"]["loss_2"] for each in run.records(0, "metrics")] == pytest.approx(generator)


TRAINED = "loss = back(mse(x, y))"
CALLS = {
    "acts first": f"scores = model(X[:1])\n{TRAINED}",
    "acts, and has a penalty": f"model(X[:1])\n{TRAINED}\nback(model[0].weight.abs().mean())",
    "acts often": f"for row in X: model(row).argmax()\n{TRAINED}",
    "another model acts": f"action = other(X[:1])\n{TRAINED}",
    "evaluates first": f"score = mse(X, Y)\n{TRAINED}",
    "evaluates after the forward": "out = model(x)\nscore = mse(X, Y)\nloss = back(F.mse_loss(out, y))",
    "evaluates in eval mode": f"model.eval()\nscore = mse(X, Y)\nmodel.train()\n{TRAINED}",
    "detached target": "target = model(X).mean().detach()\nloss = back(mse(x, y + target))",
    "fails first": f"try: model(X[:, :2])\nexcept RuntimeError as e: assert 'shapes' in str(e)\n{TRAINED}",
    "draws a batch": f"probe = next(iter(DataLoader(X, 5)))\nwith torch.no_grad(): model(probe)\n{TRAINED}",
    "draws from an open loader": f"score = model(next(held_out))\n{TRAINED}",
    "evaluates a loader": f"for probe in DataLoader(X, 5): model(probe)\n{TRAINED}",
    "pair": "loss = back(F.mse_loss(model(x), model(-x)))",
    "row by row": "loss = back(sum(model(row[None]).mean() for row in x))",
    "two stages": "score = model[2](model[0](X))\nloss = back(F.mse_loss(model[2](model[0](x)), y))",
    "attack": PASSES["attack"],
    "sharpness-aware": PASSES["sharpness-aware"],
}


@both_sources
@pytest.mark.parametrize("body", CALLS.values(), ids=CALLS)
def test_samples_are_the_rows_that_were_trained_on(train, body, batches):
    run = train(script(body, batches), ranks=1)
    assert run.column("samples") == [20, 20, 8] and "probe failed" not in run.out()


@pytest.mark.parametrize("wrap", ["torch.jit.script(model)", "torch.compile(model, backend='eager')"])
def test_an_evaluation_by_a_compiled_model_does_not_count(train, wrap):
    run = train(script(CALLS["evaluates first"], SLICES, f"model = {wrap}"), ranks=1)
    assert run.column("samples") == [20, 20, 8]


def test_a_batch_that_is_drawn_for_later_does_not_count(train):
    run = train(script(f"probe = next(held_out)\n{TRAINED}\nmodel(probe)"), ranks=1)
    assert run.column("samples") == [20, 20, 8]


@pytest.mark.parametrize("skip", ["if i == 1: continue", "if i == 1: back(mse(x, y)); continue"])
def test_a_skipped_batch_does_not_count(train, skip):
    run = train(script(f"{skip}\n{TRAINED}"), ranks=1)
    assert run.column("samples") == [20, 8] and run.column("loss") == pytest.approx(run.result()["losses"])


def test_batches_that_share_one_backward_pass_all_count(train):
    body = "total = mse(x, y) + (total if i else 0)\nif i < 2: continue\nloss = back(total)"
    assert train(script(body), ranks=1).column("samples") == [48]


def test_a_recurrent_cell_counts_its_batch_once(train):
    body = "state = None\nfor _ in range(9): state = model(x[:1], state)\nloss = back(state.mean())"
    setup = "model = nn.GRUCell(6, 4)"
    assert train(script(body, SLICES, setup), ranks=1).column("samples") == [1] * 3


def test_a_late_evaluation_adds_no_tokens_and_its_batches_are_freed(train):
    source = """
        import weakref
        model = Lm()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for i, rows in enumerate(TEXT.split(4)):
            if i == 11:
                model(TEXT[:, :-1], TEXT[:, 1:]).item()
            model(rows[:, :-1], rows[:, 1:]).backward()
            optimizer.step()
        inputs = []
        for _ in range(50):
            inputs.append(weakref.ref(rows := TEXT[:, :-1].clone()))
            model(rows, rows)
        assert sum(each() is not None for each in inputs) <= 4
    """
    assert train(source, ranks=1).column("tokens") == [32] * 12


@both_sources
@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("", "optimizer = torch.optim.Adam(model.parameters())"),
        ("", "model = other; optimizer = torch.optim.Adam(other.parameters())"),
        ("second = torch.optim.Adam(model.parameters())", "optimizer = second"),
    ],
    ids=["new optimizer", "new model", "made in advance"],
)
def test_a_replaced_optimizer_costs_no_record(train, setup, change, batches):
    body = f"if i == 2: old = optimizer; {change}\n{TRAINED}"
    run = train(script(body, batches, setup), ranks=1)
    assert run.column("step") == [1, 2, 3] and run.column("loss") == pytest.approx(run.result()["losses"])


def test_an_input_with_no_batch_dimension_is_one_sample(train):
    source = """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for length in (3, 5):
            sum(model(state).sum() for state in X[:length]).backward()
            optimizer.step()
    """
    assert train(source, ranks=1).column("samples") == [3, 5]
