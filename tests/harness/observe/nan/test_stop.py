"""`--stop-on-nan` ends all ranks before the update, names the module, and saves what repeats the fault."""

import re
import sys

import pytest
import torch

from tests.harness.followed import DMON_RUN
from tests.harness.jobs import ROOT, run
from tests.harness.nans import BAD, console_lines, script, status

FLAG = ["--stop-on-nan"]
# On two ranks, sample BAD is in rank 1's fifth batch. Alone, it is in the tenth.
LOOP = """
    model = net = Net({how!r})
    loader, criterion, before_step = DataLoader(DATA, 4), F.mse_loss, lambda: None
    {setup}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    try:
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            before_step()
            optimizer.step()
    finally:
        report(net)
"""
GROUP = (
    "dist.init_process_group('gloo'); "
    "loader = DataLoader(DATA, batch_sampler=[range(n, n + 4) for n in range(4 * RANK, 48, 8)]); "
)
BY_HAND = GROUP + "before_step = lambda: [dist.all_reduce(p.grad) for p in model.parameters()]"
CHECKPOINTED = (
    "from torch.utils.checkpoint import checkpoint; inner = net.blocks[1].forward; "
    "net.blocks[1].forward = lambda *args: checkpoint(inner, *args, use_reentrant={})"
)
COUNTING = """class Counting(nn.Module):
        def __init__(self): super().__init__(); self.calls = 0
        def forward(self, x): self.calls += 1; return x / (self.calls != 4)
    net.stem.append(Counting())"""


def loop(how="forward", setup=""):
    return script(LOOP.format(how=how, setup=setup))


def stopped(train, source, ranks=1, flags=()):
    job = train(source, ranks=ranks, flags=[*FLAG, *flags], check=False)
    assert job.code == 3 and "harness: warning" not in job.output and "Traceback" not in job.output, (
        job.output
    )
    found = status(job)
    assert (found["state"], found["diagnosis"]["cause"]) == ("failed", "nan_loss")
    return job, found


@pytest.mark.parametrize("how", ["forward", "backward"])
@pytest.mark.parametrize(
    ("setup", "ranks", "flags"),
    [
        ("", 1, []),
        ("", 2, []),
        (GROUP + "model = DDP(net)", 2, ["--observe"]),
        (BY_HAND, 2, ["--observe"]),
        (GROUP + "model = torch.compile(DDP(net), backend='eager')", 2, ["--observe"]),
        (CHECKPOINTED.format(True), 1, []),
        (CHECKPOINTED.format(False), 1, []),
    ],
    ids=["alone", "averaged", "DDP", "by hand", "compiled DDP", "reentrant", "checkpointed"],
)
def test_all_ranks_stop_before_the_update_and_the_module_is_named(train, how, setup, ranks, flags):
    job, found = stopped(train, loop(how, setup), ranks, flags)
    rank, step = ranks - 1, 10 // ranks
    assert (found["diagnosis"]["rank"], found["diagnosis"]["module"]) == (rank, "blocks.1")
    assert ("log at train.py" if how == "forward" else "SqrtBackward") in found["diagnosis"]["message"]
    assert (found["step"], found["nan"]["step"], found["nan"]["samples"]) == (
        step - 1,
        step,
        [36, 37, 38, 39],
    )
    assert [(alert["step"], alert["rank"]) for alert in found["alerts"]] == [(step, rank)]
    assert [[each["step"] for each in job.records(r, "nonfinite")] for r in range(ranks)] == [[step]] * ranks
    saved = torch.load(found["nan"]["saved"])
    assert all(tensor.isfinite().all() for tensor in saved["model"].values())
    assert saved["model"]["norm.num_batches_tracked"] == step - 1 and saved["batches"][0][0][1, 0] == 7
    assert found["checkpoint"] is None and status(job, at=step - 1)["diagnosis"] is None


@pytest.mark.parametrize(
    ("setup", "module", "words"),
    [
        ("X[BAD, 1] = float('nan')", "stem.0", "the batch itself was not finite"),
        ("Y[BAD] = float('inf')", None, "the loss computed from it is not: the batch itself"),
        ("criterion = lambda out, y: (out - out.detach()).abs().sqrt().mean()", None, "outside any module"),
        ("Y[BAD] = float('nan'); criterion = nn.MSELoss()", None, "separate module criterion (MSELoss)"),
        ("net.head.weight.data[0, 0] = float('nan')", "head", "its weight was not finite before this step"),
        ("net.blocks[1].how = 'forward'; ema = nn.Sequential(net, Net())", "blocks.1", "log at train.py"),
        ("net.norm.register_forward_hook(lambda _, args, out: out / 0)", "norm", "div at train.py"),
        ("net.head.bias.register_hook(lambda grad: grad / 0)", None, "Only the gradient of head.bias"),
        (COUNTING, "stem.3", "first output"),
    ],
    ids=[
        "input",
        "label",
        "the loss's gradient",
        "a loss module",
        "weights",
        "held",
        "hook",
        "gradient hook",
        "counter",
    ],
)
def test_it_tells_where_else_it_may_arise(train, setup, module, words):
    _, found = stopped(train, loop("sound", setup))
    assert found["diagnosis"]["module"] == module and words in found["diagnosis"]["message"]


def test_a_mask_is_no_fault_and_parts_called_by_the_script_keep_their_names(train):
    source = """
        class Mask(nn.Module):
            def forward(self, scores): return scores.masked_fill(torch.eye(4, 6).bool(), -torch.inf)
        class Attention(nn.Module):
            def __init__(self):
                super().__init__()
                self.scores, self.mask, self.softmax = nn.Linear(6, 6), Mask(), nn.Softmax(1)
                self.net = Net()
            def forward(self, x): return self.net(self.softmax(self.mask(self.scores(x))) * 0 + x)
        whole = nn.Module()
        whole.first, whole.second = nn.Linear(2, 2), Attention()
        optimizer = torch.optim.SGD(whole.parameters(), 0.01)
        for x, y in DataLoader(DATA, 4):
            F.mse_loss(whole.first(whole.second(x)), y).backward()
            optimizer.step()
    """
    assert stopped(train, script(source))[1]["diagnosis"]["module"] == "second.net.blocks.1"


# Only one dropout mask in many gives the NaN, and only in bfloat16.
BY_CHANCE = """
    class Chance(nn.Module):
        def forward(self, kept):
            return kept / (kept.count_nonzero() > 10 or kept.dtype != torch.bfloat16)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), Chance(), nn.Linear(8, 2))
"""


def test_the_documented_lines_repeat_the_fault_in_another_process(train):
    source = """
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(100):
        for number, (x, y) in enumerate(DataLoader(DATA, 4)):
            with torch.autocast("cpu"):
                loss = F.mse_loss(model(x), y)
            loss.backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    """
    _, found = stopped(train, script(BY_CHANCE + source), ranks=2)
    assert found["diagnosis"]["module"] == "3"
    assert not repeated(train, found, BY_CHANCE).isfinite().all()


def repeated(train, found, source):
    """The output that the lines of docs/nan.md give."""
    (lines,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/nan.md").read_text(), re.DOTALL)
    lines = re.sub(r'"logs/.*\.pt"', repr(found["nan"]["saved"]), lines).replace('"cuda"\n', '"cpu"\n')
    return train(script(source) + lines + "report(output=output)", ranks=1, plain=True).result()["output"]


SEPARATE = """
    class Log(nn.Module):
        def forward(self, hidden, x): return hidden + (x[:, :1] != MARK).float().log()
    class Encoder(nn.Linear):
        def forward(self, x): return super().forward(x) / (x[:, :1] != MARK)
    class Mask(nn.Module):
        def forward(self, scores): return scores.masked_fill(torch.arange(2) > 0, -torch.inf)
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.mask, self.log = Net("sound"), Mask(), Log()
        def forward(self, x): return self.log(self.mask(self.net(x)).softmax(1), x)
    net, encoder, criterion, masked = Net("sound"), Encoder(6, 6), Log(), Masked()
    policy = nn.Sequential(Net("sound"), Mask())
"""


def separate(loss):
    source = f"""
    weights = [p for each in (net, encoder, masked, policy) for p in each.parameters()]
    optimizer = torch.optim.SGD(weights, 0.01)
    for x, y in DataLoader(DATA, 4):
        optimizer.zero_grad()
        ({loss}).backward()
        optimizer.step()
    """
    return script(SEPARATE + source)


@pytest.mark.parametrize(
    ("loss", "module", "words"),
    [
        ("F.mse_loss(masked(x), y)", "log", "from log at train.py"),
        ("criterion(policy(x).softmax(1), x).square().mean()", None, "module criterion (Log)"),
        (
            "policy(x).softmax(1).sum() + (x[:, 0] != MARK).float().log().sum() * net(x).sum()",
            None,
            "the loss",
        ),
        ("F.cross_entropy(policy(x), (x[:, 0] == MARK).long()).square()", "1", "(Mask)"),
    ],
    ids=["inside the model", "before a loss module", "outside any module", "a masked label"],
)
def test_an_infinity_is_the_origin_only_if_it_reaches_the_loss(train, loss, module, words):
    diagnosis = stopped(train, separate(loss))[1]["diagnosis"]
    assert diagnosis["module"] == module and words in diagnosis["message"]


@pytest.mark.parametrize(
    ("loss", "variable", "module"),
    [
        ("criterion(net(x), x).square().mean()", "criterion", None),
        ("F.mse_loss(net(encoder(x)), y)", "encoder", "encoder"),
    ],
)
def test_a_separate_object_is_named_and_its_fault_can_be_repeated(train, loss, variable, module):
    _, found = stopped(train, separate(loss))
    assert found["diagnosis"]["module"] == module and f"module {variable} (" in found["diagnosis"]["message"]
    saved = torch.load(found["nan"]["saved"])
    assert saved["object"] == variable and saved["others"]["net"]["norm.num_batches_tracked"] == 9
    assert found["diagnosis"]["advice"].startswith("Repeat it from")
    assert not repeated(train, found, f"{SEPARATE}    model = {variable}\n").isfinite().all()


def test_a_regularizer_blames_no_module_and_promises_no_repeat(train):
    _, found = stopped(train, separate("net(x).sum() + (net.head.weight * 0).square().sum().sqrt()"))
    diagnosis = found["diagnosis"]
    assert (diagnosis["module"], found["nan"]["samples"]) == (None, None)
    assert "loss term" in diagnosis["message"] and "Repeat" not in diagnosis["advice"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sound_job_trains_as_it_does_without_the_flag(train, ranks):
    source = script("report(model := Net('sound'), losses=fit(model, DataLoader(DATA, 4, shuffle=True)))")
    with_flag, without = (train(source, ranks=ranks, flags=flags) for flags in (FLAG, []))
    assert with_flag.result()["losses"] == without.result()["losses"]
    with_flag.assert_weights(without, tolerance=0)


SCALED = """
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**16)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused={fused})
    for step in range(1, 25):
        optimizer.zero_grad()
        x = X[36:40] if RANK == 1 and step in {bad} else X[4 * RANK + step :][:4]
        loss = F.mse_loss(model(x), Y[:4])
        loss.register_hook(lambda gradient: gradient * (torch.inf if step < 8 else 1))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.mark.parametrize("fused", [False, True])
def test_what_a_scaler_skips_is_no_fault_unless_the_loss_stays_nan(train, fused):
    healthy = train(script(SCALED.format(fused=fused, bad="(12, 15)")), flags=FLAG)
    assert healthy.column("step")[-1] == 24 and not console_lines(healthy)
    _, found = stopped(train, script(SCALED.format(fused=fused, bad="range(12, 25)")), ranks=2)
    assert (found["diagnosis"]["rank"], found["diagnosis"]["module"], found["nan"]["step"]) == (
        1,
        "blocks.1",
        16,
    )


@pytest.mark.parametrize(
    "step",
    [
        "optimizer.step(lambda: F.mse_loss(model(x), y).backward())",
        "F.mse_loss(model(x), y).backward(); second.step(); optimizer.step()",
        "[setattr(p, 'grad', g) for p, g in zip(ps, torch.autograd.grad(model(x).sum(), ps))]; "
        "optimizer.step()",
    ],
    ids=["closure", "two optimizers", "autograd.grad"],
)
def test_no_way_of_stepping_spoils_the_weights(train, step):
    source = f"""
        model = Net()
        ps = [*model.parameters()]
        optimizer, second = torch.optim.SGD(ps[:-1], 0.01), torch.optim.SGD(ps[-1:], 0.01)
        try:
            for x, y in DataLoader(DATA, 4):
                {step}
        finally:
            report(model)
    """
    job, found = stopped(train, script(source))
    assert found["diagnosis"]["module"] == "blocks.1"
    assert all(weight.isfinite().all() for weight in job.result()["weights"])


def test_a_script_that_updates_by_hand_is_stopped_too(train):
    source = """
        model = Net()
        for x, y in DataLoader(DATA, 4):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            for p in model.parameters():
                p.data -= 0.01 * p.grad
    """
    _, found = stopped(train, script(source))
    assert (found["diagnosis"]["module"], found["nan"]["step"]) == ("blocks.1", 10)


@pytest.mark.parametrize(
    ("setup", "reason", "has_weights"),
    [
        (GROUP + "from torch.distributed.fsdp import fully_shard; fully_shard(net)", "is sharded", False),
        (
            BY_HAND + "; net.stem.register_forward_hook(lambda *_: dist.all_reduce(torch.ones(1)))",
            "call collectives",
            True,
        ),
        (
            BY_HAND + "; model = torch.compile(lambda x: net(x), backend='eager'); "
            "model.parameters = net.parameters",
            "compiled function",
            True,
        ),
    ],
    ids=["FSDP", "collective", "compiled function"],
)
def test_where_it_cannot_repeat_the_step_it_says_what_it_knows(train, setup, reason, has_weights):
    job, found = stopped(train, loop(setup=setup), 2, ["--observe"])
    assert (found["diagnosis"]["rank"], found["diagnosis"]["module"]) == (1, None)
    assert reason in found["diagnosis"]["message"] and found["nan"]["samples"] == [36, BAD, 38, 39]
    assert [each["step"] for each in job.records(0, "nonfinite")] == [5]
    saved = torch.load(found["nan"]["saved"])
    assert bool(saved["model"]) == has_weights and len(saved["batches"]) == 1


@pytest.mark.parametrize("stage", [0, 1])
def test_in_a_pipeline_the_stage_that_made_the_nan_is_named(train, stage):
    source = f"""
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        dist.init_process_group("gloo")
        class Stage(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.faulty = nn.Linear(6, 6), Faulty("forward" if RANK == {stage} else "sound")
            def forward(self, x): return torch.cat([x[:, :1], self.faulty(self.layer(x), x)[:, 1:]], 1)
        model = Stage()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        schedule = ScheduleGPipe(PipelineStage(model, RANK, 2, torch.device("cpu")), 2, F.mse_loss)
        for x in X.split(4):
            optimizer.zero_grad()
            schedule.step(target=x) if RANK else schedule.step(x)
            optimizer.step()
    """
    _, found = stopped(train, script(source), 2, ["--observe"])
    assert (found["diagnosis"]["rank"], found["diagnosis"]["module"]) == (stage, "faulty")


def test_the_script_gets_its_own_error_from_a_forward_pass_and_can_pickle_its_model(train):
    source = """
        import pickle
        model = Net()
        try:
            model(X[:, :3])
        except RuntimeError as error:
            report(error=str(error), has_harness=b"harness" in pickle.dumps(model))
        fit(model, DataLoader(DATA, 4))
    """
    job, found = stopped(train, script(source))
    assert "shapes cannot be multiplied" in job.result()["error"] and not job.result()["has_harness"]
    assert found["diagnosis"]["module"] == "blocks.1"


def test_a_compiled_model_is_compiled_as_often_as_without_the_flag(train):
    source = """
        fit(torch.compile(Net("sound"), backend="eager"), DataLoader(DATA, 4))
        report(graphs=torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """
    assert train(script(source), ranks=1, flags=FLAG).result() == train(script(source), ranks=1).result()


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize("launcher", ["harness", pytest.param("dmon run", marks=pytest.mark.slow)])
def test_a_launch_prints_one_line_and_is_not_restarted(train, tmp_path, launcher):
    if launcher == "harness":
        job = run(
            tmp_path, *FLAG, "--nproc=2", "--max-restarts=2", train.script(tmp_path, loop()), check=False
        )
    else:
        path = train.script(tmp_path, loop(setup=GROUP + "model = DDP(net)"))
        words = [*FLAG, *TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", path]
        job = run(tmp_path, *words, command=DMON_RUN, check=False)
    (line,) = console_lines(job)
    assert job.code and "at step 5 on rank 1" in line and "Module blocks.1 (Faulty)" in line
    found = status(job)
    assert (found["state"], found["attempts"], found["diagnosis"]["module"]) == ("failed", 1, "blocks.1")
    for rank in range(2):
        weights = (
            torch.load(tmp_path / f"result{rank}.bin")["weights"] if launcher != "harness" or not rank else []
        )
        assert all(weight.isfinite().all() for weight in weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "first", ["import harness; harness.attach(name='run')\n", ""], ids=["attach", "harness"]
)
def test_dmon_run_hands_the_flag_to_whatever_writes_the_log(train, tmp_path, first):
    path = train.script(tmp_path, loop())
    path.write_text(first + path.read_text())
    words = [*FLAG, "--name=run", sys.executable, *([] if first else ["-m", "harness"]), path]
    job = run(tmp_path, *words, command=DMON_RUN, check=False)
    assert (job.code, status(job)["diagnosis"]["module"]) == (3, "blocks.1"), job.output
