"""A script that knows of ranks: nothing is sharded or averaged twice, and its own steps are logged."""

import pytest

PRELUDE = """
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler
"""
INIT = PRELUDE + "dist.init_process_group('gloo')\n"
TRAIN_LM = """
torch.manual_seed(RANK)
model, losses = Lm(), []
model.head = nn.Sequential(nn.Dropout(0.1), model.head)
{wrap}
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
loader = DataLoader(TEXT, 4, sampler=DistributedSampler(TEXT))
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for rows in loader:
        loss = model(rows[:, :-1], rows[:, 1:])
        loss.backward()
        losses.append(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
torch.save(RANK, f"shard{{RANK}}.pt")
report(model, losses=losses)
"""
FSDP = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
"""
COMPILED = "model = DDP(torch.compile(model, fullgraph=True, backend='aot_eager'))"


def assert_identical(run, reference):
    for own, plain in zip(run.results(), reference.results(), strict=True):
        assert all(a.equal(b) for a, b in zip(own["weights"], plain["weights"], strict=True))


@pytest.mark.parametrize(
    ("wrap", "flags"),
    [("model = DDP(model)", []), ("model = DDP(model)", ["--observe"]), (FSDP, [])],
    ids=["DDP", "DDP under --observe", "FSDP2"],
)
def test_a_script_that_opens_its_own_group_is_bit_identical_and_rightly_logged(train, wrap, flags):
    source = INIT + TRAIN_LM.format(wrap=wrap)
    run = train(source, flags=flags)
    assert_identical(run, train(source, plain=True))
    for rank in (0, 1):
        assert run.column("loss", rank) == run.result(rank)["losses"]
        assert run.column("step", rank) == list(range(1, 13))
        assert (run.column("tokens", rank), run.column("samples", rank)) == ([32] * 12, [4] * 12)
        assert run.info(rank)["dp_rank"] == rank
        assert len(run.records(rank, "checkpoint")) == 1


@pytest.mark.parametrize("wrap", ["model = DDP(model)", FSDP, COMPILED], ids=["DDP", "FSDP2", "compiled"])
def test_a_script_may_leave_the_opening_of_the_group_to_the_harness(train, wrap):
    source = TRAIN_LM.format(wrap=wrap)
    run = train(PRELUDE + source)
    assert_identical(run, train(INIT + source, plain=True))
    assert run.column("loss", 1) == run.result(1)["losses"] and run.column("tokens") == [32] * 12


def test_ddp_with_a_plain_loader_gets_its_data_sharded(train):
    alone = train("model = mlp(); fit(model, DataLoader(DATA, 8)); report(model)", ranks=1, plain=True)
    train(PRELUDE + "model = DDP(mlp()); fit(model, DataLoader(DATA, 4)); report(model)").assert_weights(
        alone
    )


def test_a_script_that_only_asks_for_its_rank_is_still_made_parallel(compare):
    compare("""
        import torch.distributed as dist
        if "RANK" in os.environ:
            assert dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) == (RANK, 2)
        model, loader = mlp(), DataLoader(DATA, B)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if RANK == 0:
            next(iter(loader))
        report(model, losses=fit(model, loader, optimizer=optimizer))
    """)


def test_a_script_that_checks_before_it_opens_the_group_finds_it_closed(train):
    run = train(PRELUDE + "assert not dist.is_initialized()\ndist.init_process_group('gloo')")
    assert "only observed" in run.out()


def test_what_was_prepared_is_undone_when_the_script_opens_its_group_late(train):
    source = f"""{PRELUDE}
model = mlp(seed=RANK)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
dist.init_process_group("gloo")
fit(model, DataLoader(DATA, 4, shuffle=True), optimizer=optimizer)
report(model)
"""
    assert_identical(train(source), train(source, plain=True))
    first, second = train(INIT + "report(draws=[torch.rand(1).item(), np.random.rand()])").results()
    assert all(a != b for a, b in zip(first["draws"], second["draws"], strict=True))


def test_observe_leaves_a_one_process_script_as_it_is(train):
    source = "model = mlp(seed=RANK); fit(model, DataLoader(DATA, 4, shuffle=True)); report(model)"
    run = train(source, flags=["--observe"])
    assert_identical(run, train(source, plain=True))
    assert len(run.column("step")) == 24


@pytest.mark.parametrize("prelude", [PRELUDE, INIT])
def test_both_kinds_run_on_one_rank(train, prelude):
    run = train(
        prelude + "assert 'RANK' not in os.environ" + TRAIN_LM.format(wrap="model = DDP(model)"), ranks=1
    )
    assert run.column("loss") == run.result()["losses"]


ON_ALL_TEXT = """
torch.manual_seed(0)
model = Lm()
{prepare}
optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
for rows in TEXT.split(16):
    model(rows[:, :-1], rows[:, 1:]).backward()
    {after}
    optimizer.step()
"""
TENSOR_PARALLEL = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.distributed.tensor import Replicate
mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
parallelize_module(model, mesh["tp"], {"head": RowwiseParallel(input_layouts=Replicate())})
"""
BY_HAND = "model.head.register_forward_hook(lambda _, __, out: dist.all_reduce(out.data))"


def dp_ranks(run):
    assert all(run.info(r)["dp_known"] == ("dp_rank" in run.info(r)) for r in range(run.ranks))
    return [run.info(rank).get("dp_rank") for rank in range(run.ranks)]


def test_tensor_parallel_ranks_share_a_batch(train):
    assert dp_ranks(train(INIT + ON_ALL_TEXT.format(prepare=TENSOR_PARALLEL, after=""))) == [0, 0]


def test_tensor_parallelism_inside_fsdp_counts_each_batch_once(train):
    prepare = (
        TENSOR_PARALLEL
        + "from torch.distributed.fsdp import fully_shard\nfully_shard(model, mesh=mesh['dp'])"
    )
    assert dp_ranks(train(INIT + ON_ALL_TEXT.format(prepare=prepare, after=""), ranks=4)) == [0, 0, 1, 1]


def test_gradients_averaged_by_hand_are_data_parallel(train):
    after = "for p in model.parameters(): dist.all_reduce(p.grad)"
    assert dp_ranks(train(INIT + ON_ALL_TEXT.format(prepare="", after=after))) == [0, 1]


def test_tensor_parallelism_by_hand_is_unknown_until_the_user_says(train):
    source = INIT + ON_ALL_TEXT.format(prepare=BY_HAND, after="")
    assert dp_ranks(train(source)) == [None, None]
    assert dp_ranks(train(source, flags=["--ranks-per-batch", 2])) == [0, 0]
    assert dp_ranks(train("os.environ['DMON_DP_RANK'] = '0'" + source)) == [0, 0]


def test_a_pipelines_last_stage_logs_the_loss_and_its_first_the_tokens(train):
    run = train(f"""{INIT}
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
model = [nn.Embedding(11, 8), nn.Sequential(nn.Linear(8, 11), nn.LogSoftmax(-1))][RANK]
stage = PipelineStage(model, RANK, 2, torch.device("cpu"))
schedule = ScheduleGPipe(stage, 4, lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()))
optimizer, means = torch.optim.SGD(model.parameters(), 0.1), []
for rows in TEXT.split(16):
    losses = []
    schedule.step(target=rows[:, 1:], losses=losses) if RANK else schedule.step(rows[:, :-1].clone())
    means.append(sum(loss.item() for loss in losses) / 4)
    optimizer.step()
report(losses=means)
""")
    assert run.column("loss", 1) == pytest.approx(run.result(1)["losses"])
    assert run.column("loss", 0) == [None] * 3
    assert run.column("tokens", 0)[1:] == [128] * 2 and run.column("tokens", 1) == [None] * 3
    assert dp_ranks(run) == [0, 0]
