"""Where a NaN began, in logs of many ranks and in plain logs."""

import math
import textwrap
from pathlib import Path

import pytest

import sample_logs
from tests import logs


def test_the_first_of_many_ranks_is_named_with_its_samples(tmp_path):
    logs.write_run(
        tmp_path, 16, 40, change=lambda rank, step: step >= 31 - (rank == 11) and {"loss": math.nan}
    )
    for rank in range(16):
        fields = {"loss": math.nan if rank == 11 else 2.0, "grad_norm": math.inf, "before": [[29, 7.5, None]]}
        record = logs.record("nonfinite", logs.T0 + 30, step=30, indices=[rank, "b"], **fields)
        logs.append(tmp_path / f"rank{rank}.jsonl", record)
    found = logs.snapshot(tmp_path).diagnosis
    assert "first on rank 11 (node02), with samples 11, b" in found.message
    assert found.evidence[0].text.splitlines()[1:] == ["samples 11, b", "grad norm, steps 29 to 30: 7.5 inf"]


def test_a_plain_log_gives_its_own_gradient_norm_and_loss_scale(tmp_path):
    lines = [
        f"step {n} | loss {3.0 if n < 50 else 'nan'} | grad_norm {n} | loss_scale {1 << 20 - n // 10}"
        for n in range(10, 100, 10)
    ]
    (path := tmp_path / "train.log").write_text("\n".join([*lines, "Training finished", ""]))
    origin = logs.snapshot(path).nan
    assert (origin.step, origin.samples, origin.grad_norm[-2:]) == (50, None, ((40, 40), (50, 50)))
    assert origin.loss_scale[-1] == (50, 1 << 15)


@pytest.mark.parametrize(
    ("losses", "began"),
    [
        ([8, 3.5, 83, 2e6, 1.7e15], 3),
        ([2] * 30 + [2 * 1.5**n for n in range(1, 100)], 33),
        ([2] * 30 + [1e9], 31),
        ([2] * 30 + [25], None),
        ([0.1] * 30 + [4, 5, 3, 4] * 9, None),
        ([9 / n for n in range(1, 40)], None),
    ],
    ids=["at once", "slowly", "one jump", "a hard batch", "a new level", "falling"],
)
def test_only_a_loss_that_grows_until_the_nan_has_blown_up(tmp_path, losses, began):
    lines = (f"step {n} | loss {loss:.4f}\n" for n, loss in enumerate([*losses, *[math.nan] * 3], 1))
    (path := tmp_path / "train.log").write_text("".join(lines))
    assert logs.snapshot(path).nan.blow_up_step == began


def test_the_demos_headline_fits_the_three_lines_of_a_small_screen():
    found = logs.snapshot(Path(sample_logs.__file__).with_name("nan")).diagnosis
    assert len(textwrap.wrap(f"{found.message} {found.advice}", 76)) <= 3
