"""Ranks train the model that one process would, whatever the script does with its gradients."""

# The scripts are strings, which read best unbroken.
# ruff: noqa: E501

from textwrap import dedent, indent

import pytest

PLAIN_STEP = """
loss = F.mse_loss(model(x), y)
losses.append(loss.item())
loss.backward()
"""
UPDATE = """
optimizer.step()
optimizer.zero_grad()
"""


def script(step=PLAIN_STEP + UPDATE, setup="", optimizer="torch.optim.SGD(model.parameters(), 0.1, 0.9)"):
    return f"""
model, losses = mlp(), []
{dedent(setup)}
optimizer = {optimizer}
for epoch in range(2):
    for i, (x, y) in enumerate(DataLoader(DATA, B)):
{indent(dedent(step), " " * 8)}
report(model, losses=losses)
"""


def with_output(expression, setup="", **more):
    return script(PLAIN_STEP.replace("model(x)", expression) + UPDATE, setup, **more)


CHECKPOINT = "from torch.utils.checkpoint import checkpoint"
SCRIPTS = {
    "AdamW": script(optimizer="torch.optim.AdamW(model.parameters(), 0.01)"),
    "clipping": script(PLAIN_STEP + "nn.utils.clip_grad_norm_(model.parameters(), 0.1)" + UPDATE),
    "clipping what the optimizer does not hold": script(
        PLAIN_STEP + "nn.utils.clip_grad_norm_(model.parameters(), 0.1)" + UPDATE,
        optimizer="torch.optim.SGD(model[2].parameters(), 0.1)",
    ),
    "accumulation with a short last group": script("""
        loss = F.mse_loss(model(x), y)
        group = [*group, loss.item()] if i % 4 else [loss.item()]
        (loss / 4).backward()
        if i % 4 == 3 or i == 5:
            losses.append(sum(group) / len(group))
            optimizer.step()
            optimizer.zero_grad()
    """),
    "accumulation with no division": script("""
        loss = F.mse_loss(model(x), y)
        group = [*group, loss.item()] if i % 2 else [loss.item()]
        loss.backward()
        if i % 2:
            losses.append(sum(group) / 2)
            optimizer.step()
            optimizer.zero_grad()
    """),
    "GradScaler with an overflow on one rank": script(
        """
        overflow = torch.where((x == X[9]).all(dim=1), 1e38, 1.0)[:, None]
        output = model(x)
        output.register_hook(lambda gradient: gradient * overflow)
        loss = F.mse_loss(output, y)
        losses.append(loss.item())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert (epoch, i) != (1, 5) or scaler.get_scale() == 2**14
        """,
        "scaler = torch.amp.GradScaler('cpu')",
    ),
    "two optimizers on one loss": script(
        PLAIN_STEP + UPDATE + "other.step(); other.zero_grad()",
        "other = torch.optim.Adam(model[0].parameters(), 0.01)",
        "torch.optim.SGD(model[2].parameters(), 0.1)",
    ),
    "two optimizers with a loss each": script(
        """
        optimizer.zero_grad()
        loss = model[1](y).mean() - model[1](model[0](x).detach()).tanh().mean()
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
        other.zero_grad()
        model[1](model[0](x)).square().mean().backward()
        other.step()
        """,
        "model = nn.ModuleList([model, nn.Linear(2, 1)]); other = torch.optim.SGD(model[0].parameters(), 0.1)",
        "torch.optim.SGD(model[1].parameters(), 0.1)",
    ),
    "parameters unused on some ranks, and on all": with_output(
        "torch.stack([model[1](row) if row[0] > 1 else model[0](row) for row in x])",
        "model = nn.ModuleList([model, nn.Linear(6, 2), nn.Linear(6, 2)])",
        optimizer="torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)",
    ),
    "a layer unfrozen later": script("model[0].requires_grad_(epoch == 1)" + PLAIN_STEP + UPDATE),
    "a group added later": script(
        "if (epoch, i) == (1, 0): optimizer.add_param_group({'params': model[0].requires_grad_().parameters()})"
        + PLAIN_STEP
        + UPDATE,
        "model[0].requires_grad_(False)",
        "torch.optim.SGD(model[2].parameters(), 0.1)",
    ),
    "a new optimizer in each epoch": script(
        "if i == 0: optimizer = torch.optim.Adam(model.parameters(), 0.01)" + PLAIN_STEP + UPDATE
    ),
    "tied weights": script(
        setup="model = mlp(nn.Linear(8, 8), nn.Linear(8, 8)); model[2].weight = model[1].weight"
    ),
    "forward called directly": with_output("model.forward(x)"),
    "submodules called directly": with_output("model[2](model[0](x).tanh())"),
    "activation checkpointing": with_output("checkpoint(model, x, use_reentrant=False)", CHECKPOINT),
    "reentrant checkpointing of a shared layer in many buckets": with_output(
        "model[3](checkpoint(model[1], checkpoint(model[1], model[0](x), use_reentrant=True), use_reentrant=True))",
        f"""{CHECKPOINT}; model = mlp(nn.Linear(8, 8))
if buckets := sys.modules.get("harness.parallel.buckets"): buckets.BUCKET_BYTES = 1""",
    ),
    "a compiled module": with_output(
        "fast(x)", "fast = torch.compile(model, fullgraph=True, backend='aot_eager')"
    ),
    "a compiled function": with_output(
        "fast(x)", "fast = torch.compile(lambda x: model(x), fullgraph=True, backend='aot_eager')"
    ),
    "a compiled step": script(
        "losses.append(step(x, y).item())",
        """
        @torch.compile(backend="eager")
        def step(x, y):
            loss = F.mse_loss(model(x), y)
            own = loss.detach().clone()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return own
        """,
    ),
    "LBFGS": script(
        """
        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x.double()), y.double())
            loss.backward()
            return loss * 1
        losses.append(optimizer.step(closure).item())
        """,
        "model.double()",
        "torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn='strong_wolfe')",
    ),
    "an optimizer that calls its base class": script(
        setup="""
        torch.optim.SGD(model.parameters())
        class Mine(torch.optim.SGD):
            def step(self):
                super().step()
        """,
        optimizer="Mine(model.parameters(), 0.1)",
    ),
    "sparse gradients": with_output(
        "model((x[:, 0].abs() * 3).long())", "model = nn.Embedding(20, 2, sparse=True)"
    ),
    "mixed types": with_output("model[2](model[0](x).double()).float()", "model[2].double()"),
    "a scripted model": script(setup="model = torch.jit.script(model)"),
    "a second model after the first": script(
        setup="fit(mlp(seed=1), DataLoader(DATA, B)); model, losses = mlp(), []"
    ).replace("report(model, losses=losses)", "report(model)"),
    "a model and optimizer that were unpickled": script(
        setup="import copy; optimizer = torch.optim.SGD(model.parameters(), 0.1)",
        optimizer="copy.deepcopy([model, optimizer]); model, optimizer = optimizer",
    ),
    "a large layer": script(setup="model = mlp(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 8))"),
    "lazy layers": script(setup="model[0] = nn.LazyLinear(8)"),
    "weights updated by hand": script(
        PLAIN_STEP
        + """with torch.no_grad():
    for p in model.parameters():
        p -= 0.1 * p.grad
model.zero_grad()""",
        optimizer="None",
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_two_ranks_train_the_model_of_one_process_at_twice_the_batch(compare, name):
    compare(SCRIPTS[name])


def test_three_ranks_do_too(compare):
    compare(script(), ranks=3)


def test_gradients_that_the_script_assigns_are_averaged_at_the_step(compare):
    step = """
    gradients = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
    for p, gradient in zip(model.parameters(), gradients):
        p.grad = gradient
    optimizer.step()
    losses = None
    """
    assert compare(script(step)).column("samples") == [4] * 12


def test_ranks_start_from_rank_0s_weights_frozen_ones_included(compare):
    compare(script(setup="model = mlp(seed=RANK); model[0].requires_grad_(False)"))
