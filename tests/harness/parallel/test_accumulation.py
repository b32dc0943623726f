"""Gradients stay local between a step's backward passes, and the script cannot tell."""

from textwrap import dedent

import pytest
import torch

STEPS = 8
UPDATE = "optimizer.step(); optimizer.zero_grad()"
NORM = "sum(p.grad.square().sum() for p in model.parameters() if p.grad is not None)"


def script(between="", update=UPDATE, setup="", passes="3", forward="model(x)"):
    """`local` lists the passes after which the gradients had not been averaged.

    `between` is hidden in a string, so that it does not change the guess that the loop trains.
    """
    return f"""
model, seen, local = mlp(), [], []
{dedent(setup)}
optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9)
batches = iter(DataLoader(torch.utils.data.ConcatDataset([DATA] * 6), B))
for step in range({STEPS}):
    for i in range({passes}):
        x, y = next(batches)
        loss = F.mse_loss({forward}, y)
        loss.backward()
        seen.append(loss.detach())
        local += [(step, i)] * ("grad" in vars(nn.Parameter))
        exec({between!r})
    {update}
report(model, seen=seen, local=local)
"""


def later(code):
    """In a step whose first pass the harness takes for one of several."""
    return f"if (step, i) == (5, 0): {code}"


SCRIPTS = {
    "a read after each pass": script(f"seen.append({NORM})"),
    "a read by the private name": script(later("seen.append(model[0].bias._grad.clone())")),
    "a read on another thread": script(
        later(f"seen.append(pool.submit(lambda: {NORM}).result())"),
        setup="from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(1)",
    ),
    "a read in inference mode": script(later(f"seen.append(torch.inference_mode()(lambda: {NORM})())")),
    "a read in compiled code": script(
        "if step > 3: seen.append(norm())", setup=f"norm = torch.compile(lambda: {NORM}, backend='aot_eager')"
    ),
    "a model that is compiled again": script(
        later("torch._dynamo.reset()"),
        setup="run = torch.compile(model, backend='aot_eager')",
        forward="run(x)",
    ),
    "clipping between passes": script(later("nn.utils.clip_grad_norm_(model.parameters(), 0.01)")),
    "a gradient that is kept, and read later": script(
        later("kept = model[0].weight.grad") + "\nif step == 5: seen.append(kept.clone())"
    ),
    "a gradient that a hook keeps": script(
        "if kept and step == 5: seen.append(kept[0].clone())",
        setup="kept = []; model[0].bias.register_post_accumulate_grad_hook("
        "lambda p: kept.append(p.grad) if step == 5 else None)",
    ),
    "a gradient that is replaced": script(
        later("model[0].bias.grad = torch.ones(8); del model[2].bias.grad")
    ),
    "a shorter step, with clipping": script(
        update=f"seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1)); {UPDATE}",
        passes="3 - (step == 5)",
    ),
    "a shorter and a longer step": script(passes="3 - 2 * (step == 4) + 2 * (step == 7)"),
    "a shorter step under GradScaler": script(
        update="scaler.scale(x); scaler.step(optimizer); scaler.update(); optimizer.zero_grad()",
        setup="scaler = torch.amp.GradScaler('cpu', init_scale=2.0)",
        passes="3 - (step == 5)",
    ),
    "a layer that one rank uses, in an early pass": script(
        setup="model[1].rare = nn.Parameter(torch.ones(2)); model[1].unused = nn.Parameter(torch.ones(2))",
        forward="model(x) + (rare * model[1].rare if (rare := (x == X[1]).all(1)[:, None]).any() else 0)",
        update=f"assert model[1].unused.grad is None; {UPDATE}",
    ),
    "a layer that is frozen between passes": script(later("model[0].requires_grad_(False)")),
    "reentrant checkpointing of a shared layer": script(
        setup="from torch.utils.checkpoint import checkpoint; model = mlp(nn.Linear(8, 8))",
        forward="model[3](checkpoint(model[1], model[1](model[0](x)).tanh(), use_reentrant=True))",
    ),
}


def as_one_process(train, source):
    together, alone = train(source, 4), train(source, 8, ranks=1, plain=True)
    together.assert_weights(alone)
    torch.testing.assert_close(together.result()["seen"], alone.result()["seen"], rtol=1e-4, atol=1e-5)
    return together.result()["local"]


def test_all_but_a_steps_last_pass_stay_local_once_that_has_been_seen(train):
    assert as_one_process(train, script()) == [(step, i) for step in range(3, STEPS) for i in (0, 1)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_script_sees_what_one_process_would(train, name):
    assert (4, 0) in as_one_process(train, SCRIPTS[name])


@pytest.mark.parametrize("reader", [0, 1])
def test_one_rank_may_be_alone_in_reading(train, reader):
    source = script(f"if (step, i) == (5, 0) and (B == 8 or RANK == {reader}): norm = {NORM}")
    source += f"report(model, norm=norm if B == 8 or RANK == {reader} else None)"
    together, alone = train(source, 4), train(source, 8, ranks=1, plain=True)
    together.assert_weights(alone)
    torch.testing.assert_close(together.result(reader)["norm"], alone.result()["norm"])


@pytest.mark.parametrize(
    "source",
    [
        script(update="optimizer.step(); optimizer.zero_grad(set_to_none=False)"),
        script(passes="1 + step % 2"),
        script(setup="B == 4 and torch.distributed.barrier()"),
    ],
    ids=["gradients that outlive their step", "steps that take turns", "a process group"],
)
def test_where_that_is_not_safe_every_pass_is_averaged(train, source):
    assert as_one_process(train, source) == []


def test_rank_0_trains_on_when_another_ends_with_local_gradients(train):
    job = train(script(later("RANK and sys.exit()")))
    assert job.column("step") == [*range(1, STEPS + 1)]
    assert "trains on alone" in job.output
