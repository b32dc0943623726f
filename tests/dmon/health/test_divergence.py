import json
import math

import pytest

from tests.logs import T0, snapshot, start, write_run


def printed(tmp_path, lines, later_s=0.0):
    (tmp_path / "job.log").write_text("".join(f"{line}\n" for line in lines))
    return snapshot(tmp_path / "job.log", later_s=later_s)


def kinds(run):
    return [(alert.kind, alert.step, alert.end_step) for alert in run.alerts]


def test_a_loss_of_0_beside_a_nan_gradient_norm_has_diverged(tmp_path):
    good = [f"step {n}/100 loss {3 - n / 100} grad_norm 0.8" for n in range(10, 70, 10)]
    run = printed(tmp_path, good + [f"step {n}/100 loss 0.0 grad_norm nan" for n in range(70, 101, 10)])
    assert (run.state, run.diagnosis.cause, run.diagnosis.evidence[0].line) == ("failed", "nan_loss", 7)
    assert "became NaN at step 70, with the loss printed as 0" in run.diagnosis.message


def test_a_loss_that_is_no_longer_printed_beside_a_nan_gradient_norm_has_diverged(tmp_path):
    good = [
        f"iteration {n}/900 | samples: {n * 8} | lm loss: {9 - n / 10} | grad norm: 1.5 | lr: 0.1"
        for n in range(1, 31)
    ]
    run = printed(
        tmp_path,
        good + [f"iteration {n}/900 | samples: {n * 8} | grad norm: nan | lr: 0.1" for n in range(31, 56)],
    )
    assert (run.state, kinds(run)) == ("running", [("nan_loss", 31, None)])
    assert "no loss printed" in run.diagnosis.message


def test_a_gradient_norm_that_stays_nan_has_diverged(tmp_path):
    write_run(tmp_path, 2, 400, change=lambda _, step: {"grad_norm": math.nan if step >= 300 else 1.0})
    assert kinds(snapshot(tmp_path, at=306)) == []
    assert kinds(snapshot(tmp_path, at=307)) == [("nan_loss", 300, None)]
    assert snapshot(tmp_path, at=318).diagnosis is None
    assert snapshot(tmp_path, at=319).diagnosis.cause == "nan_loss"
    assert snapshot(tmp_path).state == "failed"


def test_a_loss_scaler_may_skip_its_first_steps_and_a_few_later(tmp_path):
    def change(rank, step):
        return {"grad_norm": math.inf if step <= 33 or step % 50 < 4 else 1.0}

    write_run(tmp_path, 1, 203, change=change)
    assert (snapshot(tmp_path).state, kinds(snapshot(tmp_path))) == ("finished", [])
    assert snapshot(tmp_path, at=33).diagnosis is None


def test_a_loss_that_goes_on_falling_has_not_diverged(tmp_path):
    write_run(tmp_path, 1, 200, change=lambda _, step: {"grad_norm": math.nan})
    assert (snapshot(tmp_path).state, kinds(snapshot(tmp_path))) == ("finished", [("nan_loss", 1, None)])


def test_frequent_bad_batches_are_an_alert_and_no_divergence(tmp_path):
    write_run(tmp_path, 1, 200, change=lambda _, step: step % 2 == 0 and {"loss": math.nan})
    assert (snapshot(tmp_path).state, kinds(snapshot(tmp_path))) == ("finished", [("nan_loss", 2, None)])


@pytest.mark.parametrize(
    ("count", "diverged"),
    [
        (lambda step: f"skipped={max(step - 200, 0)}", True),
        (lambda step: f"number of skipped iterations: {10 * (step > 200)}", True),
        (lambda step: "skipped=10", False),
        (lambda step: f"number of skipped iterations: {step % 3}", False),
    ],
)
def test_steps_that_are_all_skipped_have_diverged(tmp_path, count, diverged):
    run = printed(tmp_path, [f"step={n} | loss=2.5 | {count(n)}" for n in range(10, 501, 10)])
    assert kinds(run) == [("nan_loss", 210, None)] * diverged
    assert (run.diagnosis is not None) == diverged


def test_a_nan_without_quotes_in_a_json_line_is_read(tmp_path):
    steps = [
        {"event": "step", "time": T0 + n, "step": n, "loss": math.nan if n > 5 else 2.0} for n in range(1, 31)
    ]
    (tmp_path / "rank0.jsonl").write_text("".join(json.dumps(each) + "\n" for each in [start(0, 1), *steps]))
    run = snapshot(tmp_path)
    assert (run.bad_lines, run.step, run.diagnosis.cause) == (0, 30, "nan_loss")


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        (["step 90/100 loss 1.2 grad_norm nan", "step 100/100 loss 0.0 grad_norm nan"], "failed"),
        (["step 90/100 loss nan grad_norm nan", "step 100/100 loss nan grad_norm nan"], "failed"),
        (["step 100/100 loss 0.0 grad_norm nan", "step 100/100 eval_loss nan"], "failed"),
        (["step 100/100 loss nan grad_norm nan", "step 100/100 eval_loss 2.1"], "finished"),
        (["step 100/100 loss 2.1 grad_norm nan"], "finished"),
    ],
)
def test_a_nan_in_the_last_readings(tmp_path, ending, state):
    good = [f"step {n}/100 loss {3 - n / 100} grad_norm 0.8" for n in range(10, 90, 10)]
    assert printed(tmp_path, good + ending).state == state
