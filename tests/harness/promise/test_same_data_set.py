"""Rule 2: ranks agree on what the script draws between passes, and differ in their samples."""

import pytest

DRAWS = {
    "torch": "torch.randperm(48).tolist()",
    "NumPy": "np.random.permutation(48).tolist()",
    "Python": "random.sample(range(48), 48)",
    "a new NumPy generator": "np.random.default_rng().permutation(48).tolist()",
    "an old NumPy generator": "old.permutation(48).tolist()",
}


@pytest.mark.parametrize("leave", ["pass", "if step == 1: break"], ids=["whole epochs", "left early"])
def test_ranks_agree_on_what_is_drawn_after_training_has_begun(train, leave):
    run = train(f"""
        old, drawn = np.random.default_rng(), []
        for fold in range(3):
            drawn.append([{", ".join(DRAWS.values())}])
            rows, model = drawn[-1][fold][:40], mlp(nn.Dropout(), seed=None)
            optimizer = torch.optim.SGD(model.parameters(), random.uniform(0.01, 0.1))
            for step, (x, y) in enumerate(DataLoader(TensorDataset(X[rows], Y[rows]), B, shuffle=True)):
                F.mse_loss(model(x + random.random() + np.random.rand()), y).backward()
                optimizer.step()
                {leave}
        report(model, drawn=drawn)
    """)
    first, second = (result["drawn"] for result in run.results())
    assert first == second and len({tuple(each) for fold in first for each in fold}) == 15
    run.assert_weights()


def test_a_permutation_drawn_for_each_task_is_one_processs(compare):
    source = """
        model = mlp()
        for task in range(3):
            fit(model, DataLoader(TensorDataset(X[:, torch.randperm(6)], Y), B, shuffle=True), 1)
        report(model)
    """
    compare(source, split=8)


OWN_SPLIT = "rows = torch.randperm(48, generator=torch.Generator().manual_seed(os.getpid()))[:32]\n"


@pytest.mark.parametrize("data", ["torch.utils.data.Subset(DATA, rows)", "TensorDataset(X[rows], Y[rows])"])
def test_a_split_that_the_ranks_cannot_share_stops_the_job_and_the_flag_lets_it_run(train, data):
    source = f"model = mlp(); fit(model, DataLoader(DATA, B))\n{OWN_SPLIT}fit(model, DataLoader({data}, B))"
    run = train(source, check=False)
    assert run.code == 2 and "rows that another holds out" in run.output and "--no-shard" in run.output
    assert len(train(source, flags=["--no-shard", "train.py:4"]).column("step")) == 12 + 16


WITHOUT_LOADER = """
for fold in range(2):
    {}
    model = mlp(seed=None)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range(6):
        picked = rows[torch.randint(32, (4,))]
        F.mse_loss(model(X[picked]), Y[picked]).backward()
        optimizer.step()
report(model, rows=rows.tolist(), rate=rate)
"""


def test_with_no_loader_ranks_agree_on_later_draws_from_a_generator_that_the_loop_leaves_alone(train):
    run = train(
        WITHOUT_LOADER.format("rows, rate = torch.tensor(np.random.permutation(48)), random.random()")
    )
    first, second = run.results()
    assert (first["rows"], first["rate"]) == (second["rows"], second["rate"])


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("rows, rate = torch.randperm(48), 0.1", "`rows`"),
        ("rows, rate = torch.arange(48), torch.rand(()).item() / 10", "the optimizer's lr"),
    ],
)
def test_with_no_loader_a_later_draw_from_the_loops_generator_stops_the_job(train, line, name):
    run = train(WITHOUT_LOADER.format(line), check=False)
    assert run.code == 2 and f"{name} differs between ranks" in run.output


@pytest.mark.parametrize(
    "options",
    ["", "num_workers=1", "num_workers=1, persistent_workers=True", "num_workers=1, worker_init_fn=seed"],
)
def test_a_data_set_that_draws_its_items_gives_other_ones_on_each_rank_and_in_each_epoch(train, options):
    run = train(f"""
        def seed(worker):
            np.random.seed(torch.initial_seed() % 2**32), random.seed(torch.initial_seed())
        class Drawn:
            def __len__(self): return 16
            def __getitem__(self, index):
                return torch.tensor([torch.rand((), dtype=float), np.random.rand(), random.random()] * 2)
        model, seen, loader = mlp().double(), [], DataLoader(Drawn(), B, {options})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(2):
            for x in loader:
                seen += x[:, :3].flatten().tolist()
                model(x).square().mean().backward()
                optimizer.step()
        report(seen=seen)
    """)
    assert len({value for result in run.results() for value in result["seen"]}) == 2 * 16 * 3


STEPS = """
model, seen = mlp(), []
optimizer = torch.optim.SGD(model.parameters(), 0.01)
{before}
for step in range({steps}):
    rows = torch.as_tensor({rows})
    seen.append(rows.tolist())
    x = X[rows]
    optimizer.zero_grad()
    F.mse_loss(model({inputs}), Y[rows]).backward()
    optimizer.step()
torch.save(model.state_dict(), "model.pt")
report(model, seen=seen)
"""
IN_ORDER = "(torch.arange(5) + step) % 48"


def steps(rows, before="", inputs="x", count=24):
    return STEPS.format(rows=rows, before=before, inputs=inputs, steps=count)


@pytest.mark.parametrize(
    "rows",
    [
        "(step % 6 or np.random.seed(step), np.random.randint(48, size=8))[1]",
        "(step % 6 or torch.manual_seed(step), torch.randint(48, (8,)))[1]",
        "(random.seed(step), random.sample(range(48), 8))[1]",
    ],
    ids=["NumPy in each epoch", "torch in each epoch", "Python in each step"],
)
def test_a_script_that_seeds_again_still_draws_other_batches_on_each_rank(train, rows):
    first, second = (result["seen"] for result in train(steps(rows)).results())
    assert sum(a == b for a, b in zip(first[6:], second[6:], strict=True)) <= 3


@pytest.mark.parametrize(
    "source",
    [
        steps(IN_ORDER, inputs="x + torch.randn_like(x)"),
        steps(IN_ORDER, before="next(iter(DataLoader(DATA, 4)))"),
        steps(f"torch.randint(48, (8,)) if step < 10 else {IN_ORDER}"),
    ],
    ids=["under noise", "after a look at a loader", "only later"],
)
def test_equal_batches_are_found(train, source):
    run = train(source, check=False)
    assert run.code == 2 and "same batches" in run.output and "--allow-same-batches" in run.output


def test_equal_batches_may_be_allowed_and_then_get_one_note(train):
    run = train(steps(IN_ORDER), flags=["--allow-same-batches"])
    (note,) = run.records(0, "note")
    assert "same batches" in note["message"] and len(run.column("step")) == 24


def test_a_policy_gradient_script_whose_episodes_begin_alike_is_not_refused(train):
    run = train("""
        policy = mlp()
        optimizer = torch.optim.SGD(policy.parameters(), 0.01)
        for episode in range(20):
            state, chosen, total = torch.ones(1, 6), [], 0
            for turn in range(8):
                choice = torch.distributions.Categorical(logits=policy(state))
                chosen.append(choice.log_prob(action := choice.sample()))
                state, total = state.roll(1) + action - 0.5, total + action.item()
            optimizer.zero_grad()
            (-total * torch.cat(chosen).mean()).backward()
            optimizer.step()
        report(policy)
    """)
    run.assert_weights()
    assert run.column("loss", 0) != run.column("loss", 1)


def test_an_unshuffled_loader_gives_each_rank_neighbouring_rows(train):
    """Every other row may be of one class."""
    run = train("""
        model, seen = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for rows in DataLoader(range(16), 4):
            seen += rows.tolist()
            F.mse_loss(model(X[rows]), Y[rows]).backward()
            optimizer.step()
        report(seen=seen)
    """)
    assert [result["seen"] for result in run.results()] == [
        [0, 1, 2, 3, 8, 9, 10, 11],
        [4, 5, 6, 7, 12, 13, 14, 15],
    ]


def test_a_last_batch_of_one_row_for_each_rank_does_not_break_batch_norm(train):
    source = "model = mlp(nn.BatchNorm1d(8)); fit(model, DataLoader(TensorDataset(X[:42], Y[:42]), B, True))"
    assert train(source).column("samples")[:6] == [4, 4, 4, 4, 4, 2]


ENDLESS = """
def endless():
    while True:
        yield from DataLoader(DATA, B)
model, batches = mlp(), endless()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for task in range(3):
    {}
    for step in range(4):
        x, y = next(batches); mixed = torch.randperm(len(x))
        F.mse_loss(model(x[:, order] + x[mixed]), y).backward()
        optimizer.step()
report(model, order=list(map(int, order)))
"""


@pytest.mark.parametrize(
    "draw", ["torch.randperm(6)", "np.random.permutation(6)", "random.sample(range(6), 6)"]
)
def test_a_permutation_that_is_drawn_inside_a_pass_and_differs_gets_a_line(train, draw):
    (note,) = train(ENDLESS.format(f"order = {draw}")).records(0, "note")
    assert "`order` differs between ranks" in note["message"]


def test_seeding_just_before_it_makes_the_ranks_agree(train):
    run = train(ENDLESS.format("torch.manual_seed(task); order = torch.randperm(6)"))
    assert run.result(0)["order"] == run.result(1)["order"] and not run.records(0, "note")


def test_a_rank_that_comes_late_to_each_epoch_still_takes_rank_0s_shuffle(train):
    run = train("""
        model, seen = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(4):
            time.sleep(0.4 * WHO)
            generator = torch.Generator().manual_seed(os.getpid())
            for rows in DataLoader(range(48), 24, shuffle=True, generator=generator):
                seen.append(rows.tolist())
                F.mse_loss(model(X[rows]), Y[rows]).backward(), optimizer.step()
        report(seen=seen)
    """)
    first, second = (result["seen"] for result in run.results())
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [list(range(48))] * 4


def test_with_no_loader_a_later_split_that_an_object_holds_stops_the_job(train):
    source = """
        class Fold:
            def __init__(self, parts):
                self.parts, model = parts, mlp()
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
                for step in range(4):
                    x, y = (each[np.random.choice(32, 4)] for each in parts["train"])
                    F.mse_loss(model(x), y).backward(), optimizer.step()
        def split(rows): return {"train": (X[rows], Y[rows])}
        for _ in range(2):
            Fold(split(np.random.permutation(48)[:32]))
    """
    run = train(source, check=False)
    assert run.code == 2 and "`train` differs between ranks" in run.output


def test_short_epochs_that_are_shuffled_by_hand_differ_after_the_first(train):
    rows = "(order := order if step % 3 else np.random.permutation(48))[step % 3 :: 3]"
    first, second = (result["seen"] for result in train(steps(rows)).results())
    assert [a == b for a, b in zip(first, second, strict=True)] == [True] * 3 + [False] * 21


def test_a_script_that_loads_its_optimizer_does_not_repeat_its_first_epochs_under_a_new_name(train, tmp_path):
    source = f"""
        model, seen, path = mlp(), [], Path({str(tmp_path / "saved.pt")!r})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for part, state in zip((model, optimizer), torch.load(path) if path.exists() else ()):
            part.load_state_dict(state)
        for rows in DataLoader(range(48), 8, shuffle=True):
            seen += rows.tolist()
            F.mse_loss(model(X[rows]), Y[rows]).backward(), optimizer.step()
        torch.save([model.state_dict(), optimizer.state_dict()], path)
        report(seen=seen)
    """
    assert len({tuple(train(source).result()["seen"]) for _ in range(3)}) == 3
