"""Ranks draw equal random numbers before training, and a checkpoint holds their states as plain values."""

import random

from harness.checkpoint import files

UNSEEDED = """
class Batches:
    rng = np.random.default_rng()

split, other = Batches.rng.permutation(48).tolist(), np.random.default_rng().permutation(48).tolist()
{}
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    rows = Batches.rng.integers(48, size=8).tolist()
    F.mse_loss(model(X[rows]), Y[rows]).backward()
    optimizer.step()
report(model, split=split, other=other, rows=rows, seeded=np.random.default_rng(seed=7).random())
"""


def test_ranks_agree_on_a_split_by_an_unseeded_numpy_generator_and_then_draw_their_own(train):
    first, second = train(UNSEEDED.format("")).results()
    assert first["split"] == second["split"] != first["other"] == second["other"]
    assert first["rows"] != second["rows"]
    assert first["seeded"] == second["seeded"]


def test_unseeded_numpy_generators_differ_in_a_script_that_is_distributed_itself(train):
    first, second = train(UNSEEDED.format('torch.distributed.init_process_group("gloo")')).results()
    assert first["rows"] != second["rows"]


def test_a_first_epoch_shuffled_by_hand_is_stopped_with_its_cause(train):
    source = """
        model = mlp()
        for rows in torch.randperm(48).split(4):
            F.mse_loss(model(X[rows]), Y[rows]).backward()
    """
    run = train(source, check=False)
    assert run.code == 2 and "shuffle the first epoch equally" in run.output


def test_a_checkpoint_holds_no_pickle_of_its_own_and_no_path(train):
    run = train("""
        import harness
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        state = harness.resume(model=model, optimizer=optimizer, every=2)
        for x, y in DataLoader(DATA, 4, shuffle=True):
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    """)
    path = run.folder / "logs/run/checkpoints/step-00000002.pt"
    assert str(run.folder).encode() not in path.read_bytes()
    (place,) = files.read(path)["ranks"][1]["harness"]["data"]["places"]
    _, python, numpy = place["random"]
    random.Random().setstate(python)
    assert numpy["bit_generator"] == "MT19937"
