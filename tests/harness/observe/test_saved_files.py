"""A run's `checkpoint` is the last one that was saved while training was sound, and that is still there."""

import os
import shutil

import pytest

from tests.harness.nans import script, status

# Step 10 has the bad sample.
LOOP = """
    model = Net({how!r})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    os.makedirs("out/a", exist_ok=True)
    for step, (x, y) in enumerate(DataLoader(DATA, 4), 1):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        state = model.state_dict()
        {save}
"""
EACH = "torch.save(state, f'out/a/{step}.pt')"
RENAMED = "torch.save(state, 'out/a/tmp'); os.replace('out/a/tmp', f'out/a/{step}.pt')"
ROTATED = (
    "step > 1 and os.replace('out/a/last.pt', 'out/a/before.pt'); "
    "torch.save(state, 'out/a/tmp'); os.replace('out/a/tmp', 'out/a/last.pt')"
)
COPIED = (
    "import shutil; torch.save(state, 'out/a/last.pt'); "
    "step in {} and shutil.copyfile('out/a/last.pt', 'out/a/best.pt')"
)
SAFE = "from safetensors.torch import save_file; save_file(state, f'out/a/{step}.safetensors')"
BESIDE = (
    "torch.save({'model': {k: v.clone() for k, v in state.items()}}, f'out/a/{step}.pt'); "
    "torch.save(optimizer.state_dict(), 'out/a/optimizer.pt'); torch.save({'outputs': y}, 'out/a/y.pt')"
)


def found(job, at=None):
    checkpoint = status(job, at)["checkpoint"]
    return checkpoint and (checkpoint["step"], os.path.relpath(checkpoint["path"], job.folder / "out"))


@pytest.mark.parametrize(
    ("how", "save", "flags", "expected"),
    [
        ("sound", EACH, [], (12, "a/12.pt")),
        ("forward", EACH, [], (9, "a/9.pt")),
        ("forward", EACH, ["--observe", "--log-every=4"], (9, "a/9.pt")),
        # Step 10's loss is finite, and its update is not.
        ("backward", EACH, ["--observe"], (9, "a/9.pt")),
        ("forward", "torch.save(model, 'out/a/last.pt')", [], None),
        ("forward", EACH + "; step > 2 and os.remove(f'out/a/{step - 2}.pt')", [], None),
        ("forward", RENAMED, [], (9, "a/9.pt")),
        ("sound", RENAMED, ["--observe"], (12, "a/12.pt")),
        ("forward", f"if step <= 10: {ROTATED}", ["--observe"], (9, "a/before.pt")),
        ("forward", f"{EACH}; os.rename('out/a', f'out/{{step}}'); os.mkdir('out/a')", [], (9, "9/9.pt")),
        ("forward", COPIED.format((3, 7)), ["--observe"], (7, "a/best.pt")),
        ("forward", COPIED.format((3, 7)), [], (7, "a/best.pt")),
        ("forward", COPIED.format((3, 12)), ["--observe"], None),
        ("forward", SAFE, ["--observe"], (9, "a/9.safetensors")),
        ("sound", BESIDE, ["--observe"], (12, "a/12.pt")),
        ("sound", "torch.save(y, 'out/a/y.pt')", [], None),
        ("forward", "with open(f'out/a/{step}.pt', 'wb') as f: torch.save(state, f)", [], (9, "a/9.pt")),
    ],
)
def test_a_scripts_own_saves(train, how, save, flags, expected):
    job = train(script(LOOP.format(how=how, save=save)), ranks=1, flags=flags)
    assert found(job) == expected


def test_a_replay_has_what_was_there_then_and_the_present_what_is_left(train):
    job = train(script(LOOP.format(how="forward", save=f"if step % 2 == 0: {RENAMED}")))
    assert [found(job, at) for at in (1, 2, 3, None)] == [None, (2, "a/2.pt"), (2, "a/2.pt"), (4, "a/4.pt")]
    (job.folder / "out/a/4.pt").unlink()
    assert found(job) == (2, "a/2.pt")
    os.utime(job.folder / "out/a/2.pt", (4e9, 4e9))
    assert found(job) is None
    shutil.rmtree(job.folder / "out/a")
    assert (found(job), found(job, 4)) == (None, (4, "a/4.pt"))


def test_harness_resume(train):
    source = """
        import harness
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        state = harness.resume(model=model, optimizer=optimizer, every=3, folder="out")
        for _, (x, y) in zip(state.steps(12), DataLoader(DATA, 4)):
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    job = train(script(source), ranks=1)
    assert found(job) == (9, "run/step-00000009.pt")
    assert "step-00000009.pt, of step 9." in status(job)["diagnosis"]["advice"]


def test_safetensors_on_two_ranks(train):
    assert found(train(script(LOOP.format(how="forward", save=SAFE)))) == (4, "a/4.safetensors")
