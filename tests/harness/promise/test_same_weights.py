"""Rule 1: all that a script trains is averaged and compared, in its own precision."""

import pytest

BY_HAND = """
model = mlp()
extra = {extra}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step, (x, y) in enumerate(DataLoader(DATA, B)):
    optimizer.zero_grad()
    F.mse_loss(model(x) * {use}, y).backward()
    optimizer.step()
    for each in {tensors}:
        if each.grad is not None:
            each.data -= 0.1 * each.grad
            each.grad = None
report(weights=[t.detach() for t in (*model.parameters(), *{tensors})])
"""


@pytest.mark.parametrize(
    ("extra", "use", "tensors"),
    [
        ("nn.Parameter(torch.ones(2))", "extra", "[extra]"),
        ("torch.ones(2, requires_grad=True)", "extra", "[extra]"),
        ("{'scale': torch.ones((), requires_grad=True)}", "extra['scale']", "extra.values()"),
        ("nn.Linear(6, 2)", "extra(x)", "extra.parameters()"),
        ("nn.Parameter(torch.ones(2))", "(extra if step else 1)", "[extra]"),
    ],
    ids=["a parameter", "a tensor", "a tensor in a dict", "a module", "from the second step on"],
)
def test_what_is_updated_by_hand_beside_an_optimizer_is_averaged(compare, extra, use, tensors):
    compare(BY_HAND.format(extra=extra, use=use, tensors=tensors))


def test_what_is_updated_by_hand_is_compared_too(train):
    source = BY_HAND.format(extra="nn.Parameter(torch.ones(2))", use="extra", tensors="[extra]")
    run = train(source.replace("0.1 * each.grad", "0.1 * each.grad + x[0, 0]"), check=False)
    assert run.code == 2 and "weights differ" in run.output and "shape (2,)" in run.output


def test_a_float64_loss_keeps_its_precision_so_lbfgs_goes_one_process_s_way(train):
    source = """
        model, seen = mlp().double(), []
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=8, line_search_fn="strong_wolfe")
        for x, y in DataLoader(DATA, B):
            def closure():
                optimizer.zero_grad()
                (loss := F.mse_loss(model(x.double()), y.double())).backward()
                seen.append(loss.item())
                return loss
            optimizer.step(closure)
        report(model, seen=seen)
    """
    alone, together = train(source, 48, ranks=1, plain=True), train(source, 24)
    together.assert_weights(alone, tolerance=1e-10)
    assert together.result()["seen"] == pytest.approx(alone.result()["seen"], rel=1e-10)


ATTACK = """
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{before}
for x, y in DataLoader(DATA, B):
    {attack}
    optimizer.zero_grad()
    F.mse_loss(model(x + 0.1 * delta.detach().sign()), y).backward()
    optimizer.step()
report(model)
"""


@pytest.mark.parametrize(
    "attack",
    [
        "F.mse_loss(model(x + (delta := torch.zeros_like(x, requires_grad=True))), y).backward(); delta = delta.grad",  # noqa: E501
        "F.mse_loss(model(x + (delta := nn.Parameter(torch.zeros_like(x)))), y).backward(); delta = delta.grad",  # noqa: E501
        "(delta,) = torch.autograd.grad(F.mse_loss(model(x.requires_grad_()), y), x)",
    ],
    ids=["a tensor", "a parameter", "autograd.grad"],
)
def test_the_gradients_of_a_batchs_own_tensors_are_not_averaged(compare, attack):
    compare(ATTACK.format(before="", attack=attack))


def test_an_optimizer_that_tunes_one_perturbation_for_each_sample_is_refused(train):
    before = "delta = nn.Parameter(torch.zeros(B, 6)); inner = torch.optim.SGD([delta], 1, maximize=True)"
    attack = "inner.zero_grad(); F.mse_loss(model(x + delta), y).backward(); inner.step()"
    run = train(ATTACK.format(before=before, attack=attack), check=False)
    assert run.code == 2 and "gradients of different samples" in run.output


def test_lazy_layers_start_as_one_processs_do(compare):
    compare("model = mlp(nn.LazyLinear(8)); fit(model, DataLoader(DATA, B)); report(model)")


def test_a_target_network_that_each_rank_refreshes_in_its_own_time_is_not_refused(train):
    train("""
        model, target = mlp(), mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(10):
            x = X[torch.randint(48, (4,))]
            F.mse_loss(model(x), 1 + 0.9 * target(x)).backward()
            optimizer.step()
            if step % 3 == WHO:
                target.load_state_dict(model.state_dict())
        report(model)
    """).assert_weights()
