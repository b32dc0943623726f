"""Rule 5: only an optimizer step proves that a loader trains, and a flag overrides each guess."""

import pytest

START = """
model, seen, loader = mlp(), [], DataLoader(DATA, B)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def update(x, y):
    optimizer.zero_grad(), F.mse_loss(model(x), y).backward(), optimizer.step()
"""
TRAINS = {
    "in a function": "for x, y in loader: update(x, y)",
    "in a comprehension": "[update(x, y) for x, y in loader]",
    "through a generator": "def forever():\n    while True: yield from loader\n"
    "for _, (x, y) in zip(range(9), forever()): update(x, y)",
    "through a progress bar": "import tqdm\nfor i, batch in enumerate(tqdm.tqdm(loader)): update(*batch)",
    "in a method": "class Run:\n    def batch(self, b): update(*b)\n"
    "    def epoch(self):\n        for b in loader: self.batch(b)\nRun().epoch()",
    "by a phase": "for phase in ('val', 'train', 'val'):\n    for x, y in loader:\n"
    "        if phase == 'train': update(x, y)\n        else: seen.append(len(model(x)))\n"
    "assert sum(seen) == 96",
    "with one step for the epoch": "for x, y in loader: F.mse_loss(model(x), y).backward()\noptimizer.step()",
}


@pytest.mark.parametrize("name", TRAINS)
def test_a_loop_that_steps_is_sharded_from_its_first_batch(compare, name):
    assert not compare(f"{START}{TRAINS[name]}\nreport(model)").records(0, "note")


WHOLE = {
    "a backward pass in training mode": "for x, y in loader:\n"
    "    model(x.requires_grad_()).sum().backward(); seen.append(x.detach())",
    "predictions in training mode": "for x, y in loader: model(x); seen.append(x)",
    "an environment's step": "class Env:\n    def step(self, a): pass\n"
    "for x, y in loader: Env().step(model(x)); seen.append(x)",
    "a list": "seen = [x for x, y in list(loader)]",
}


@pytest.mark.parametrize("name", WHOLE)
def test_the_training_loader_is_whole_and_in_order_in_a_loop_that_does_not_step(train, name):
    train(f"{START}for x, y in loader: update(x, y)\n{WHOLE[name]}\nassert torch.cat(seen).equal(X)")


# The harness cannot read which function a table holds.
HIDDEN = START + "table = [update]\nfor x, y in loader: table[0](x, y)\nreport(model)"


def test_a_step_that_the_source_hides_shards_the_rest_and_names_the_flag(train):
    run = train(HIDDEN)
    (note,) = run.records(0, "note")
    assert "--shard train.py:8" in note["message"] and len(run.column("step")) == 7
    train(HIDDEN, flags=["--shard", "train.py:8"]).assert_weights(train(HIDDEN, 8, ranks=1, plain=True))


def test_a_loop_that_was_sharded_and_only_evaluates_stops_the_job_and_names_the_flag(train):
    source = f"""{START}for x, y in loader: update(x, y)
for x, y in DataLoader(DATA, B):
    seen.append(model(x))
    if len(seen) > 100: update(x, y)
assert len(torch.cat(seen)) == 48
"""
    run = train(source, check=False)
    assert run.code == 2 and "--no-shard train.py:8" in run.output and "AssertionError" not in run.output
    train(source, flags=["--no-shard", "train.py:8"])


LENGTH = """{}holder = {{"{}": DataLoader(DATA, 4)}}
count = len(*holder.values())
for x, y in loader: update(x, y)
with torch.no_grad():
    assert sum(1 for _ in [*holder.values()][0]) == count
"""


def test_a_length_that_was_guessed_wrongly_stops_the_job_and_names_the_flag(train):
    train(LENGTH.format(START, "val"))
    run = train(LENGTH.format(START, "other"), check=False)
    assert run.code == 2 and "--no-shard train.py:8" in run.output
    train(LENGTH.format(START, "other"), flags=["--no-shard", "train.py:8"])


def test_a_flag_that_names_no_loaders_line_is_refused(train):
    run = train(f"{START}for x, y in loader: update(x, y)", flags=["--no-shard", "train.py:99"], check=False)
    assert run.code == 2 and "train.py:99" in run.output


def test_the_kind_of_script_can_be_given(train):
    source = "fit(mlp(), DataLoader(TensorDataset(X[WHO::2], Y[WHO::2]), B))"
    assert train(source, check=False).code == 2
    assert len(train(source, flags=["--script-kind", "ranked"]).column("step")) == 12


CYCLE = "def cycle(loader):\n    while True: yield from loader\n"


@pytest.mark.parametrize(
    ("name", "draw", "when"),
    [
        ("other", "next(iter(other))", "late"),
        ("other", "next(endless)", "late"),
        ("val_dl", "next(endless)", "early"),
    ],
)
def test_a_batch_that_the_training_loop_takes_to_evaluate_is_whole(compare, name, draw, when):
    score = f"if step % 2 == 0:\n        x, _ = {draw}\n        assert len(model(x)) == 48"
    lines = [score, "update(*batch)"][:: 1 if when == "early" else -1]
    loop = "for step, batch in enumerate(loader):\n    {}\n    {}".format(*lines)
    compare(
        f"{START}{CYCLE}{name} = DataLoader(DATA, 48); endless = cycle({name})\n{loop}\nreport(model)",
        split=8,
    )


def test_two_endless_loaders_of_different_lengths_stay_sharded(compare):
    compare(f"""{START}{CYCLE}
first, second = cycle(DataLoader(TensorDataset(X[:16], Y[:16]), B)), cycle(loader)
for step in range(9):
    x, y = next(first)
    other, _ = next(second)
    update(x + other, y)
report(model)
""")
