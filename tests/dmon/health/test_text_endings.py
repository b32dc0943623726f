"""When a plain log's own lines show that the job is over."""

import pytest

from tests.logs import snapshot


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("iter 20/20 loss 1.0\n", "finished"),
        ("Epoch 0 iter 20/20 loss 1.0\n", "running"),
        ("Epoch 0 iter 20/20 loss 1.0\nEnd of training\n", "finished"),
        ("iter 20/90 loss 1.0\n[exiting program at iteration 20] datetime: x\n", "stopped"),
    ],
)
def test_only_the_jobs_end_is_an_ending(tmp_path, text, state):
    (tmp_path / "train.log").write_text(text)
    assert snapshot(tmp_path).state == state
