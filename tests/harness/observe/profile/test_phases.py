"""Which phase the time of less plain loops belongs to."""

from importlib import import_module

import pytest

from tests.logs import profile_of

pytestmark = pytest.mark.slow

SET_UP = """
class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.02)
        return x
model, teacher = mlp(), mlp(Slow()).eval()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def update(loss):
    loss.backward()
    optimizer.step()
"""


def profile(train, loop):
    return profile_of(train(SET_UP + loop, ranks=1).run_dir)


def test_a_teachers_pass_is_forward_and_no_evaluation(train):
    loop = """
for x, y in DataLoader(DATA, 2):
    with torch.no_grad():
        target = teacher(x)
    update(F.mse_loss(model(x), target))
"""
    phases = profile(train, loop).phases
    assert phases["forward"] > 0.5 and phases["eval"] == 0


def test_python_between_the_model_and_backward_is_not_forward(train):
    loop = """
for x, y in DataLoader(DATA, 1):
    loss = F.mse_loss(model(x), y)
    time.sleep(0.05)
    update(loss)
"""
    found = profile(train, loop)
    assert found.phases["other"] > 0.6 and (found.lines[0].text, found.lines[0].phase) == (
        "time.sleep(0.05)",
        "other",
    )


def test_a_wrapped_models_own_module_is_evaluated_and_no_teacher(train):
    loop = """
torch.distributed.init_process_group("gloo")
wrapped = nn.parallel.DistributedDataParallel(teacher.train())
for _ in range(9):
    update(wrapped(X).sum())
    with torch.no_grad():
        wrapped.module(X)
"""
    assert profile(train, loop).phases["eval"] > 0.2


def test_a_save_by_another_library_is_saving(train):
    loop = """
exec(compile("def save_pretrained(): time.sleep(0.05)", "/lib/site-packages/saver.py", "exec"))
for _ in range(40):
    update(model(X).sum())
    save_pretrained()
"""
    assert profile(train, loop).phases["checkpoint"] > 0.5


def test_a_long_operator_is_not_blamed_on_the_next_line(train):
    loop = """
seen = list(range(2_000_000))
for _ in range(80):
    update(model(X).sum())
    is_new = -1 in seen
    optimizer.zero_grad()
"""
    top = profile(train, loop).lines[0]
    assert (top.text, top.is_before) == ("optimizer.zero_grad()", True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointings_second_pass_is_backward(train, reentrant):
    loop = f"""
from torch.utils.checkpoint import checkpoint
class Outer(nn.Module):
    def forward(self, x): return checkpoint(self.inner, x.requires_grad_(), use_reentrant={reentrant})
outer = Outer()
outer.inner = teacher.train()
for _ in range(20):
    update(outer(X.clone()).sum())
"""
    phases = profile(train, loop).phases
    assert phases["backward"] > 0.25 and phases["forward"] > 0.25 and phases["eval"] == 0


def test_an_evaluation_ends_with_its_loader(train):
    loop = """
for x, y in DataLoader(DATA, 4):
    update(F.mse_loss(model(x), y))
    with torch.no_grad():
        for x, y in DataLoader(DATA, 24):
            model(x), time.sleep(0.02)
    time.sleep(0.04)
"""
    phases = profile(train, loop).phases
    assert 0.2 < phases["eval"] < 0.7 * phases["other"]


def test_a_forward_pass_without_modules_begins_with_its_batch(train):
    loop = """
for x, y in DataLoader(DATA, 2):
    time.sleep(0.02)
    update((x @ model[0].weight.T).sum())
"""
    assert profile(train, loop).phases["forward"] > 0.5


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("update((X @ model[0].weight.T).sum())", "where the forward pass begins"),
        (
            "model[0].bias.grad, = torch.autograd.grad(model(X).sum(), model[0].bias); optimizer.step()",
            "backward()",
        ),
    ],
)
def test_steps_that_cannot_be_split_say_so(train, step, reason):
    found = profile(train, f"for _ in range(5): {step}")
    assert found.phases is None and reason in found.notes[0]


def test_what_follows_the_last_step_is_no_part_of_any(train):
    found = profile(train, "for _ in range(9): update(teacher(X).sum() + model(X).sum())\ntime.sleep(3)")
    assert found.phases["other"] < 0.5


def test_compiling_and_repeated_recompiles_are_shown(train):
    loop = """
@torch.compile(backend="eager", dynamic=False)
def loss_of(x):
    return model(x).square().mean()
for rows in range(2, 7):
    for x, y in DataLoader(TensorDataset(X[: rows * 3], Y[: rows * 3]), rows):
        update(loss_of(x))
"""
    found = profile(train, loop)
    (again,) = found.recompiled
    assert (again.function, again.times) == ("loss_of", 5)
    has_reasons = hasattr(import_module("torch._dynamo.utils").CompilationMetrics, "recompile_reason")
    assert "size mismatch" in again.reason if has_reasons else again.reason is None
    assert found.first_compile_s > 0 and found.phases["compile"] > 0.3
