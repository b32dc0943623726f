"""Averaging on GPUs costs no memory and no synchronisation, and goes on in CUDA graphs."""

# The scripts are strings, which read best unbroken.
# ruff: noqa: E501

from textwrap import dedent, indent

import pytest
import torch

# Wide enough for gradients that are reduced where they are, moved one by one, and moved together.
SETUP = """
torch.manual_seed(0)
widths = [6, 512, 1024, 32, 512, 2]
model = nn.Sequential(*(m for pair in zip(widths, widths[1:]) for m in (nn.Linear(*pair), nn.Tanh()))).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
def loss_of(x, y): return F.mse_loss(model(x), y)
kept = []
"""


def script(step, setup=""):
    return f"""{SETUP}{dedent(setup)}
for i, (x, y) in enumerate(DataLoader(DATA, B)):
    x, y = x.cuda(), y.cuda()
{indent(dedent(step), "    ")}
report(model.cpu(), kept=[each.detach().cpu() for each in kept])
"""


def assert_as_one_process(train, source, reference=None):
    together, alone = train(source, 4), train(reference or source, 8, ranks=1, plain=True)
    together.assert_weights(alone)
    torch.testing.assert_close(together.result()["kept"], alone.result()["kept"], rtol=0, atol=1e-5)
    return together


STEP = "loss_of(x, y).backward(); optimizer.step(); "
SCRIPTS = {
    "old gradients kept": script(
        STEP + "kept += [p.grad for p in model.parameters()]; optimizer.zero_grad()"
    ),
    "gradients zeroed in place, through references": script(
        STEP + "kept = kept or [p.grad for p in model.parameters()]; [g.detach_().zero_() for g in kept]"
    ),
    "some gradients freed and kept, and others accumulated": script(
        STEP
        + "kept += [model[0].bias.grad, model[6].weight.grad]; model[0].zero_grad(); model[6].zero_grad()"
    ),
    "accumulation, clipping and an unused layer": script(
        """
        loss_of(x, y).backward()
        if i % 2:
            kept.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step(), optimizer.zero_grad()
            assert model[1].unused.grad is None
        """,
        "model[1].unused = nn.Parameter(torch.ones(3, device='cuda'))",
    ),
    "accumulation that stays local": script(
        """
        for part in (slice(0, None, 2), slice(1, None, 2)):
            loss_of(x[part], y[part]).backward()
            kept += [model[0].weight.grad.clone()] if i == 4 else []
        optimizer.step(), optimizer.zero_grad()
        """
    ),
    "the script's own gradient buffer": script(
        "loss_of(x, y).backward(); kept.append(flat.norm()); optimizer.step(); flat.zero_()",
        """
        flat = torch.zeros(sum(p.numel() for p in model.parameters()), device="cuda")
        for p, part in zip(model.parameters(), flat.split([p.numel() for p in model.parameters()])):
            p.grad = part.view_as(p)
        """,
    ),
    "create_graph": script(
        """
        loss_of(x, y).backward(create_graph=True)
        assert all(p.grad.requires_grad for p in model.parameters())
        optimizer.step(), optimizer.zero_grad()
        """
    ),
    "GradScaler and a fused optimizer": script(
        "scaler.scale(loss_of(x, y)).backward(); scaler.step(optimizer); scaler.update(); optimizer.zero_grad()",
        "optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1, fused=True), torch.amp.GradScaler()",
    ),
    "channels_last": script(
        """
        loss_of(x, y).backward()
        assert all(p.grad.stride() == p.stride() and p.grad.data_ptr() % 16 == 0 for p in model.parameters())
        optimizer.step(), optimizer.zero_grad()
        """,
        """
        layers = nn.Conv2d(3, 5, 2, padding=1), nn.Flatten(), nn.Linear(30, 2)
        model = nn.Sequential(nn.Unflatten(1, (3, 1, 2)), *layers).to("cuda", memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        """,
    ),
    "reentrant checkpointing of a shared layer": script(
        STEP + "optimizer.zero_grad()",
        """
        from torch.utils.checkpoint import checkpoint
        def loss_of(x, y):
            hidden = model[0](x)
            for _ in range(2):
                hidden = checkpoint(model[2:8], hidden, use_reentrant=True)
            return F.mse_loss(model[8](hidden), y)
        """,
    ),
    "the same, into gradients that the script has assigned": script(
        STEP + "optimizer.zero_grad(set_to_none=False)",
        """
        from torch.utils.checkpoint import checkpoint
        model = nn.ModuleList([nn.Linear(6, 128), nn.Linear(128, 128), nn.Linear(128, 2)]).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        def loss_of(x, y):
            hidden = checkpoint(model[1], model[0](x), use_reentrant=True)
            return F.mse_loss(model[2](checkpoint(model[1], hidden, use_reentrant=True)), y)
        """,
    ),
    "a model on both CPU and GPU, whose hooks are delayed": script(
        STEP + "optimizer.zero_grad()",
        """
        model = nn.ModuleList([mlp(nn.Linear(8, 8)), mlp(nn.Linear(8, 8)).cuda()])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        # The CPU's branch comes last, so its backward pass starts first, and runs beside the GPU's.
        def loss_of(x, y): return F.mse_loss(model[1](x) + model[0](x.cpu()).cuda(), y)
        if buckets := sys.modules.get("harness.parallel.buckets"):
            buckets.BUCKET_BYTES, complete, delays = 1, buckets.Bucket.complete, random.Random(RANK)
            buckets.Bucket.complete = lambda self: time.sleep(delays.random() / 200) or complete(self)
        """,
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_gradients_in_buckets_behave_as_in_one_process(train, name):
    assert_as_one_process(train, SCRIPTS[name])


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_gradients_have_no_second_copy(train, set_to_none):
    source = f"""
    model = nn.Sequential(nn.Linear(6, 256), *(nn.Linear(256, 256) for _ in range(24)), nn.Linear(256, 2048)).cuda()
    optimizer, held = torch.optim.SGD(model.parameters(), 0.01), []
    def note(*_):
        torch.cuda.synchronize()
        held.append(torch.cuda.memory_allocated())
    for p in model.parameters():
        p.register_hook(note)
    for x, y in DataLoader(DATA, 8):
        model(x.cuda()).square().mean().backward()
        optimizer.step()
        note()
        optimizer.zero_grad(set_to_none={set_to_none})
        note()
    weights = sum(p.nbytes for p in model.parameters())
    report(sizes=[size / weights for size in (*held[-2:], torch.cuda.max_memory_allocated())])
    """
    *plain_held, plain_peak = train(source, ranks=1, plain=True).result()["sizes"]
    for result in train(source).results():
        *held, peak = result["sizes"]
        print(plain_held, plain_peak, held, peak)
        assert held == pytest.approx(plain_held, abs=0.02) and peak < plain_peak + 0.1


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_step_after_the_first_waits_for_the_gpu(train, ranks):
    source = """
    import gc, harness
    model, x, y = mlp(nn.BatchNorm1d(8)).cuda(), X.cuda(), Y.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in harness.resume(model=model).steps(140):
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        before = SIMULATED and synchronizations()
        if step == 70:
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            gc.collect()
        F.mse_loss(model(x + torch.randn_like(x)), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert not (step and SIMULATED) or synchronizations() == before, step
    torch.cuda.set_sync_debug_mode("default")
    report(model.cpu())
    """
    run = train(source, ranks=ranks)
    run.assert_weights()
    assert sum("loss" in step and "grad_norm" in step for step in run.records(0, "step")) == 140


AHEAD = """
model, x, y, own = mlp().cuda(), X.cuda(), Y.cuda(), random.Random(0)
optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
for step in range({steps}):
    kernel(0.01)
    seen.append(start := {start})
    F.mse_loss(model(x[start : start + 4]), y[start : start + 4]).backward()
    optimizer.step(), optimizer.zero_grad()
    {line}
report(seen=seen)
"""


def test_checks_that_are_judged_later_still_stop_the_job(train):
    line = "if step == 5: model[2].bias.data += RANK"
    drift = train(AHEAD.format(steps=400, start="RANK", line=line), check=False)
    assert drift.code == 2 and "differ by step 7, first in 2.bias" in drift.output
    same = train(AHEAD.format(steps=400, start="step % 40", line=""), check=False)
    assert same.code == 2 and "same batches" in same.output
    assert len(drift.column("step")) < 400 and len(same.column("step")) < 400


def test_a_scripts_own_generator_is_reseeded_at_the_same_step_as_on_the_cpu(train):
    run = train(AHEAD.format(steps=5, start="own.randrange(44)", line=""))
    first, second = (result["seen"] for result in run.results())
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, True, False, False, False]


WARM_UP = """
static_x, static_y = torch.ones(B, 6, device="cuda"), torch.ones(B, 2, device="cuda")
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(11):
        optimizer.zero_grad(), loss_of(static_x, static_y).backward(), optimizer.step()
torch.cuda.current_stream().wait_stream(side)
optimizer.zero_grad()
"""
CAPTURE = """
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    loss = loss_of(static_x, static_y)
    loss.backward()
"""
REPLAY = "static_x.copy_(x), static_y.copy_(y), graph.replay(); "
WHOLE = WARM_UP + CAPTURE + "    optimizer.step()"
EAGER = "optimizer.zero_grad(); loss = loss_of(x, y); loss.backward(); optimizer.step(); "
KEEP_LOSS = "kept.append(loss.detach().clone())"
GRAPHS = {
    "the whole step": script(REPLAY + KEEP_LOSS, WHOLE),
    "forward and backward": script(REPLAY + "optimizer.step(); " + KEEP_LOSS, WARM_UP + CAPTURE),
    "with eager steps between replays": script(
        f"""
        if i % 3:
            {REPLAY} kept.append(static_loss.detach().clone())
        else:
            {EAGER.replace("zero_grad()", "zero_grad(False)")} {KEEP_LOSS}
        """,
        WHOLE + "\nstatic_loss = loss",
    ),
    "make_graphed_callables": script(
        EAGER + KEEP_LOSS, WARM_UP + "model = torch.cuda.make_graphed_callables(model, (static_x,))"
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_replays_train_the_model_that_eager_steps_do(train, name):
    run = assert_as_one_process(train, GRAPHS[name], script(EAGER + KEEP_LOSS, WARM_UP))
    assert "harness: warning" not in run.output


def test_a_rank_that_ends_early_stops_the_job_before_the_next_replay(train):
    run = train(script(REPLAY + "\nif RANK and i == 2: break", WHOLE), check=False)
    assert run.code == 2 and "a CUDA graph needs all ranks" in run.out(0)


def test_replays_of_one_batch_on_all_ranks_get_a_warning(train):
    run = train(SETUP + WHOLE + "\nfor _ in range(10): graph.replay(), loss.item()")
    assert run.output.count("trained on the same batches") == 1


@pytest.mark.parametrize(
    ("setup", "count", "way_out"),
    [(WHOLE, 1, "a GPU of its own"), (WHOLE.replace("range(11)", "range(0)"), 2, "Run a step before it")],
    ids=["over gloo", "with no warm-up"],
)
def test_a_capture_that_cannot_average_is_stopped(train, setup, count, way_out):
    run = train(script(REPLAY, setup), gpus=count, check=False)
    assert run.code == 2 and way_out in run.output


def test_buckets_wait_for_the_end_of_a_backward_pass_that_may_use_the_scripts_group(train):
    """Only rank 0 has a gradient for the last layer, so only it could send that bucket early."""
    source = """
    from harness.rank import main
    model = nn.ModuleList([nn.Linear(6, 256), nn.Linear(256, 256, bias=False)]).cuda()
    optimizer, sent = torch.optim.SGD(model.parameters(), 0.1), []
    def count(): return sum(g._get_sequence_number_for_group() for g in main.current.context.recorder.private_groups)
    def inside(gradient):
        torch.distributed.all_reduce(gradient := gradient.clone())
        sent.append(count())
    for x, y in DataLoader(DATA, 8):
        torch.distributed.all_reduce(torch.ones(1, device="cuda"))
        (hidden := model[0](x.cuda())).register_hook(inside)
        (output := hidden * 1 if RANK else model[1](hidden)).register_hook(lambda _: sent.append(count()))
        output.mean().backward(), optimizer.step(), optimizer.zero_grad()
    assert sent[::2] == sent[1::2], sent
    report(model.cpu())
    """
    train(source).assert_weights()


def test_ranks_may_run_different_numbers_of_backward_passes_for_a_step(train):
    source = """
    model, x, y = mlp().cuda(), X.cuda(), Y.cuda()
    optimizer, start = torch.optim.SGD(model.parameters(), 0.05), 0
    for step, lengths in enumerate([(3, 2), (1, 4), (2, 2), (5, 1)]):
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        for rank, length in enumerate(lengths):
            for row in range(start, start + length) if B == 8 or rank == RANK else ():
                kernel(0.01)
                (F.mse_loss(model(x[row : row + 1]), y[row : row + 1]) * (4 / B)).backward()
            start += length
        optimizer.step(), optimizer.zero_grad()
    torch.cuda.set_sync_debug_mode("default")
    report(model.cpu(), kept=[])
    """
    assert_as_one_process(train, source)
