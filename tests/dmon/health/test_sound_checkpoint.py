"""The last sound checkpoint of logs that say nothing of what a file holds."""

import math

import pytest

from tests import logs


def found(path, at=None):
    checkpoint = logs.snapshot(path, at).checkpoint
    return checkpoint and (checkpoint.step, checkpoint.path)


def printed(tmp_path, line, nan_from=math.inf):
    lines = []
    for step in range(10, 401, 10):
        lines.append(f"step {step} | loss {'nan' if step >= nan_from else 5 - step / 100}")
        lines += [line.format(step)] * (step % 100 == 0)
    (path := tmp_path / "train.log").write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("[Checkpoint] saved ./checkpoints/ckpt_step{}.pt", "./checkpoints/ckpt_step200.pt"),
        ("Saving model checkpoint to out/checkpoint-{}", "out/checkpoint-200"),
        ("Model weights saved in out/checkpoint-{}/model.safetensors", "out/checkpoint-200"),
        (
            "  successfully saved checkpoint from iteration {:7} to /ckpt/7b [ t 1/1 ]",
            "/ckpt/7b/iter_0000200",
        ),
        ("Saved checkpoint ck/c_1_{0}.pt (epoch 1 @ {0} updates, score 3.2)", "ck/c_1_200.pt"),
        ("Saved model to 'runs/a/step_{}.pth'.", "runs/a/step_200.pth"),
        # It has been overwritten since.
        ("step {}: saved checkpoint to out/last.pt", None),
        ("saving checkpoint to out-shakespeare", None),
        ("saved checkpoint ckpt/epoch_{}.pt", None),
        ("Failed saving checkpoint to out/step_{}.pt", None),
        ("Saved model predictions to out/step_{}.pt", None),
        ("Loaded the checkpoint saved in out/step_{}.pt", None),
    ],
)
def test_a_plain_log_gives_one_only_where_a_line_has_its_path_and_step(tmp_path, line, path):
    assert found(printed(tmp_path, line, nan_from=250)) == (path and (200, path))


def test_a_save_that_is_only_announced_counts_once_training_goes_on(tmp_path):
    path = printed(tmp_path, "Saving model checkpoint to out/checkpoint-{}")
    assert [found(path, at) for at in (90, 110, None)] == [
        None,
        *((n, f"out/checkpoint-{n}") for n in (100, 300)),
    ]


@pytest.mark.parametrize(
    ("change", "step"),
    [
        (lambda rank, step: {}, 40),
        (lambda rank, step: {"loss": math.nan} if step == 20 else {}, 40),
        (lambda rank, step: {"loss": math.nan} if step >= 32 - rank else {}, 30),
        # Its own update may have spoiled it.
        (lambda rank, step: {"loss": math.nan} if step > 30 else {}, 20),
        (lambda rank, step: {"loss": math.nan} if step > 30 else {"grad_norm": 1.0}, 30),
        (lambda rank, step: {"grad_norm": math.nan if step > 25 else 1.0}, 20),
    ],
    ids=["healthy", "one bad batch", "one rank first", "all at once", "a finite gradient", "no updates"],
)
def test_the_readings_around_a_save_decide(tmp_path, change, step):
    logs.write_run(tmp_path, steps=45, change=change, end=None)
    saves = (logs.record("checkpoint", logs.T0 + n, step=n, path=f"/tmp/{n}.pt") for n in (10, 20, 30, 40))
    logs.append(tmp_path / "rank0.jsonl", *saves)
    assert found(tmp_path) == (step, f"/tmp/{step}.pt")
