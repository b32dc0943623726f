import pytest

from tests import logs
from tests.experiments import CRASH, lines, write
from tui.text.summary import verdict_of

SAVED = "saved checkpoint out/step150.pt\n"


@pytest.mark.parametrize(
    ("saved", "resumed", "lost"),
    [
        ("", "Resuming from checkpoint at step 150\n", 20),
        ("", "Resuming from out/checkpoint-150\n", 20),
        (SAVED, "", 20),
        # Without the checkpoint's step, the count begins at the first reading that is done again.
        ("", "Resuming from out/last.pt\n", 16),
        ("", "Resuming from epoch 3, step 30\n", 16),
    ],
)
def test_steps_lost_count_from_the_checkpoint(tmp_path, saved, resumed, lost):
    text = lines(5, 150, 0) + saved + lines(155, 170, 150) + CRASH + resumed + lines(155, 400, 1000)
    write(tmp_path, {"train.log": text})
    run = logs.snapshot(tmp_path)
    assert (run.attempts, run.steps_lost, verdict_of(run)[0]) == (2, lost, "success")
    assert [(each.step, each.text) for each in run.events if each.kind == "failure"] == [
        (170, "Attempt 1 failed: KeyError: 1")
    ]


@pytest.mark.parametrize("steps", [400, 200_000])
def test_a_failed_training_is_not_hidden_by_the_next_in_its_log(tmp_path, steps):
    first = "Namespace(seed=0, lr=0.1, stop=1)\n" + lines(5, steps // 2, 0, total=steps) + CRASH
    write(
        tmp_path,
        {"train.log": first + "Namespace(seed=3, lr=0.1, wd=0)\n" + lines(5, steps, steps, total=steps)},
    )
    run = logs.snapshot(tmp_path)
    severity, text = verdict_of(run)
    assert (run.state, severity, run.config) == ("finished", "warning", {"seed": 3, "lr": 0.1, "wd": 0})
    assert "KeyError: 1" in text


def test_trainings_that_end_well_leave_the_verdict_clean(tmp_path):
    write(tmp_path, {"train.log": "Namespace(seed=0, lr=0.1)\n" + lines(5, 400, 0) + lines(5, 400, 1000)})
    run = logs.snapshot(tmp_path)
    assert (verdict_of(run)[0], run.config) == ("success", {"seed": 0, "lr": 0.1})
