"""`harness.resume` with state that the ranks hold between them. tests/gpu has the same on GPUs, and FSDP1."""

import os

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.harness.resuming import (
    SHARDED,
    assert_same_end,
    failures,
    folder_of,
    notes,
    saved_steps,
    with_checkpoints,
)

slow = pytest.mark.slow
STAGES = """
import harness
torch.distributed.init_process_group("gloo")
model = mlp(seed=RANK)
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
state = harness.resume(model=model, optimizer=optimizer, every=2)
for step in state.steps(4):
    fit(model, [DATA[step::4]], 1, optimizer)
report(model)
"""


@pytest.mark.parametrize(
    ("how", "ranks"),
    [("fsdp2", 2), *(pytest.param(*case, marks=slow) for case in [("tp", 2), ("zero", 2), ("hsdp", 4)])],
)
def test_on_the_same_ranks_it_ends_bit_for_bit_the_same(train, how, ranks):
    options = {"ranks": ranks, "env": {"HOW": how}}
    whole = train(SHARDED, **options)
    assert_same_end(train(SHARDED, folder=with_checkpoints(whole, 2), **options), whole, 2)


@slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("fsdp2", 3), ("fsdp2", 2)),
        (("fsdp2", 2), ("fsdp2", 3)),
        (("fsdp2", 2), ("plain", 1)),
        (("plain", 1), ("fsdp2", 2)),
        (("tp", 2), ("fsdp2", 3)),
        (("zero", 3), ("zero", 2)),
        (("ddp", 2), ("plain", 1)),
    ],
    ids=str,
)
def test_on_other_ranks_the_weights_the_optimizer_and_the_schedule_go_on(train, before, after):
    whole = train(SHARDED, ranks=before[1], env={"HOW": before[0]})
    job = train(SHARDED, ranks=after[1], env={"HOW": after[0]}, folder=with_checkpoints(whole, 2))
    assert_same_end(job, whole, 2, tolerance=1e-5)
    assert f"went from {before[1]} to {after[1]}" in notes(job)
    assert saved_steps(job) == [2, 4]


@slow
def test_torchs_own_tool_makes_one_file_of_the_shards(train, tmp_path):
    whole = train(SHARDED, ranks=1, env={"HOW": "plain"})
    expected = torch.load(folder_of(whole) / "step-00000004.pt", weights_only=True)
    job = train(SHARDED, env={"HOW": "fsdp2"})
    dcp_to_torch_save(folder_of(job) / "step-00000004.shards", tmp_path / "one.pt")
    found = torch.load(tmp_path / "one.pt", weights_only=True)
    weights = expected["parts"]["model"]
    torch.testing.assert_close({key: found[f"model.{key}"] for key in weights}, dict(weights))
    assert (expected["v"], torch.load(folder_of(job) / "step-00000004.pt")["v"]) == (1, 2)


@slow
@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata"])
def test_a_damaged_or_missing_shard_sends_all_ranks_to_the_checkpoint_before(train, name):
    whole = train(SHARDED, env={"HOW": "fsdp2"})
    folder = with_checkpoints(whole, 2, 4)
    shard = folder / "logs/run/checkpoints/step-00000004.shards" / name
    os.truncate(shard, shard.stat().st_size - 1) if name.endswith("distcp") else shard.unlink()
    job = train(SHARDED, env={"HOW": "fsdp2"}, folder=folder)
    assert_same_end(job, whole, 2)
    assert (folder_of(job) / "step-00000004.damaged-shards").is_dir() and saved_steps(job) == [2, 4]


@slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("model[0].bias.data.to_local().fill_(torch.inf)", "model.0.bias is not finite on rank 1"),
        ("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (99, 99))", "File too large"),
    ],
)
def test_one_ranks_bad_shard_fails_the_save_and_leaves_nothing_of_it(train, fault, reason):
    source = SHARDED.partition("with torch.no_grad")[0]
    job = train(source, env={"HOW": "fsdp2", "DO": f"if (RANK, step) == (1, 3): {fault}"})
    assert failures(job) == [(4, reason)]
    assert sorted(path.name for path in folder_of(job).iterdir()) == [
        "step-00000002.pt",
        "step-00000002.shards",
    ]


@slow
def test_old_shards_go_with_their_checkpoint(train):
    job = train(SHARDED.replace("every=2", "every=1, keep=2"), env={"HOW": "fsdp2"})
    assert {path.stem for path in folder_of(job).iterdir()} == {"step-00000004", "step-00000005"}


def test_ranks_that_hold_other_weights_each_get_their_own_back_and_their_number_must_stay(train):
    whole = train(STAGES)
    assert_same_end(train(STAGES, folder=with_checkpoints(whole, 2)), whole, 2)
    first = torch.load(folder_of(whole) / "step-00000002.pt", weights_only=True)["parts"]["model"]
    assert first["0.weight"].shape == (8, 6)

    fewer = train(STAGES, ranks=1, folder=with_checkpoints(whole, 2), check=False)
    assert (fewer.code, "Run on 2 ranks" in fewer.output, saved_steps(fewer)) == (2, True, [2])


MIXED = """
import harness, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
HOW = os.environ["HOW"]
if HOW != "unopened":
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1))
model[2].weight = model[0].weight
model[3].requires_grad_(False)
fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
scaler, ema = torch.amp.GradScaler("cpu", enabled=False), nn.Linear(2, 2).bfloat16()
sampler = None if HOW == "unopened" else torch.utils.data.DistributedSampler(range(48))
loader, seen = DataLoader(range(48), 4, shuffle=sampler is None, sampler=sampler), []
state = harness.resume(model=model, optimizer=optimizer, scaler=scaler, ema=ema, every=3, keep=9)
for epoch in state.epochs(2):
    if sampler:
        sampler.set_epoch(epoch)
    for rows in loader:
        fit(model, [(X[rows], Y[rows, :1])], 1, optimizer)
        seen += rows.tolist()
report(model)
print("seen", *seen)
"""


@slow
@pytest.mark.parametrize(("how", "flags"), [("own", []), ("own", ["--observe"]), ("unopened", [])])
def test_tied_frozen_and_whole_tensors_resume_beside_shards_and_so_does_the_data(train, how, flags):
    def seen(job, count):
        return [row for rank in range(job.ranks) for row in job.out(rank).split("seen")[1].split()[:count]]

    options = {"env": {"HOW": how}, "flags": flags}
    whole = train(MIXED, **options)
    assert_same_end(train(MIXED, folder=with_checkpoints(whole, 3), **options), whole, 3)
    more = train(MIXED, ranks=3, folder=with_checkpoints(whole, 3), **options)
    assert sorted(map(int, seen(whole, 12) + seen(more, 8))) == list(range(48))
