"""Which lines are the training loss, the evaluation loss and the other metrics."""

import pytest

from tests.parsers.reading import read


def test_tells_training_from_evaluation_and_summaries():
    log = read(
        "val loss 9.0\n"
        "Epoch 1 [1/2] Loss: 4.0\nEpoch 1 [2/2] Loss: 3.0\nEpoch 1 done, average loss 3.5\n"
        "Val: [1/2] Loss: 5.0 (5.0)\nVal: [2/2] Loss: 3.0 (4.0)\n"
        "Epoch 2 [1/2] Loss: 2.0\nEpoch 2 [2/2] Loss: 1.0\nValidation results:\n  loss: 1.5\n"
        "New best val loss 0.1\n"
    )
    assert log.get() == {1: 4.0, 2: 3.0, 3: 2.0, 4: 1.0}
    assert log.get("eval_loss") == {1: 9.0, 2: 4.0, 4: 1.5}


def test_a_setting_about_evaluation_is_no_heading():
    log = read("step 1 loss 3.0\nevaluate: False\nworkers: 8\n")
    assert list(log.series) == [(0, "loss")]


def test_a_test_loss_does_not_join_the_validation_curve():
    log = read("step 1 loss 3.0\nval loss 2.5\nstep 2 loss 2.0\nval loss 2.25\ntest loss 9.0\n")
    assert (log.get("eval_loss"), log.last("test_loss")) == ({1: 2.5, 2: 2.25}, 9.0)


def test_the_loss_of_each_step_replaces_an_estimate_printed_first():
    log = read("step 0: train loss 6.5, val loss 6.25\niter 0: loss 6.0\niter 10: loss 5.0\n")
    assert (log.get(), log.get("eval_loss")) == ({0: 6.0, 10: 5.0}, {0: 6.25})


def test_epoch_lines_are_the_curve_where_no_step_has_a_loss():
    log = read("Epoch 1/5\n-----\ntrain Loss: 0.6\nval Loss: 0.7\nEpoch 2/5\n-----\ntrain Loss: 0.5\n")
    assert (log.get(), log.facts["step_unit"], log.facts["total_steps"]) == ({1: 0.6, 2: 0.5}, "epoch", 5)


def test_many_losses_in_each_epoch_are_numbered():
    log = read("".join(f"Epoch {n // 5} loss {9 - n / 10}\n" for n in range(15)))
    assert (list(log.get()), log.facts["step_unit"]) == (list(range(1, 16)), "reading")


def test_a_record_of_many_lines_is_one_step():
    log = read(
        "".join(f"[step={s}/9]\n    rate={s}.5\n    train/loss={9 - s}.0\n    ppl=7.5\n" for s in (1, 2, 3))
    )
    assert (log.get(), log.get("rate")) == ({1: 8.0, 2: 7.0, 3: 6.0}, {1: 1.5, 2: 2.5, 3: 3.5})


def test_steps_without_a_loss_still_show_progress():
    log = read("step=10, lr=[0.001]\nstep=20, lr=[0.002]\n")
    assert (log.get(), log.get("lr")) == ({}, {10: 0.001, 20: 0.002})


def test_a_whole_number_continues_a_series_without_a_counter():
    assert read("loss: 2.5\nloss: 2\nloss: 0\n").get() == {1: 2.5, 2: 2, 3: 0}
    assert read("loss: 1\nworkers: 8\n").series == {}


def test_a_loss_printed_as_0_keeps_the_gradient_norm_beside_it():
    log = read("{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.5'}\n" * 3)
    assert (log.get(), list(log.get("grad_norm"))) == ({1: 0, 2: 0, 3: 0}, [1, 2, 3])


def test_a_line_that_drops_its_loss_keeps_its_step_and_its_other_readings():
    log = read(
        "".join(f"step {s} | loss 2.5 | grad norm 1.0 | skipped 0\n" for s in (1, 2))
        + "".join(f"step {s} | grad norm: nan | skipped: {s - 2}\n" for s in range(3, 10))
    )
    assert (list(log.get()), list(log.get("grad_norm"))) == ([1, 2], list(range(1, 10)))
    assert log.get("skipped")[9] == 7


@pytest.mark.parametrize("form", ["loss: {}", "{{'loss': {}, 'epoch': 0.5}}"])
@pytest.mark.parametrize("stray", ["Flushed cache @ step 77", "Running evaluation"])
def test_a_stray_line_does_not_capture_a_series(form, stray):
    lines = [form.format(n + 0.5) + "\n" + f"{stray}\n" * (n % 3 == 0) for n in range(12)]
    assert list(read("".join(lines)).get().values()) == [n + 0.5 for n in range(12)]


@pytest.mark.parametrize("marks", [("[rank 0] ", "[rank 1] "), ("", "")])
def test_a_pipelines_placeholder_is_no_loss(marks):
    log = read("".join(f"{marks[1]}step {s} loss 2.5\n{marks[0]}step {s} loss -1.0 lr 0.1\n" for s in (1, 2)))
    assert (log.get(), len(log.ranks()), len(log.get("lr"))) == ({1: 2.5, 2: 2.5}, 1, 2)


def test_a_negative_loss_may_reach_minus_one():
    assert read("step 1 loss -0.9\nstep 2 loss -1.0\n").get() == {1: -0.9, 2: -1}


@pytest.mark.parametrize("line", ["val_scores={'loss': 3.5}", "step 1 | loss train: 2.5, val: 3.5"])
def test_the_phase_may_stand_apart_from_the_word_loss(line):
    assert read(f"step 1 loss 2.5\n{line}\n").get("eval_loss") == {1: 3.5}


def test_a_record_goes_on_past_an_item_that_is_no_plain_number():
    log = read("[step=5/9]\n    lr (group 0)=0.5\n    phase=warm\n    loss=2.5\n")
    assert (log.get(), log.get("lr")) == ({5: 2.5}, {5: 0.5})


def test_a_value_may_be_wrapped_onto_the_line_after_its_name():
    margin = "\n" + " " * 40
    log = read(f"Epoch 0/0 ━━━━━━ 8/8 4.00it/s v_num: 0{margin}loss: {margin}2.5 val_loss:{margin}3.5\n")
    assert (log.get(), log.get("eval_loss")) == ({8: 2.5}, {8: 3.5})


def test_a_records_memory_in_use_is_preferred_to_the_reserved_on_a_later_line():
    log = read("step 1\n  loss=2.5\n  active mem (GB)=3.0\n  reserved mem (GB)=4.0\n")
    assert log.last("vram_bytes") == 3e9


def test_steps_with_a_reward_and_no_loss_show_progress():
    assert read("step=10, mean_reward=1.5\nstep=20, mean_reward=2.5\n").get("mean_reward") == {
        10: 1.5,
        20: 2.5,
    }


def test_a_line_of_many_flags_is_the_settings():
    assert read("{'a': None, 'b': True, 'c': False, 'd': None, 'step': 5, 'loss_box': 1}\n").series == {}


def test_a_placeholder_may_be_summed_over_microbatches():
    log = read("".join(f"[rank0]:step {s} loss -8.0\n[rank1]:step {s} loss 2.5\n" for s in (1, 2)))
    assert log.ranks() == [1]


@pytest.mark.parametrize("cuts", [(), (17,)])
def test_whole_negative_losses_that_change_are_real(cuts):
    assert read("step 1 loss -80.0\nstep 2 loss -95.0\n", cuts=cuts).get() == {1: -80, 2: -95}


def json_losses(*rows):
    line = '{{"step": {}, "phase": "{}", "loss": {}, "val_acc": {}}}\n'
    log = read("".join(line.format(*row.split()) for row in rows), "log.jsonl")
    return " ".join(f"{step:.0f}:{loss}" for step, loss in log.get().items())


@pytest.mark.parametrize(
    ("row", "more"),
    [
        ("3 fit null null", " 3:nan"),
        ("3 fit null 0.5", ""),
        ("3 eval null null", ""),
        ("2 fit null null", ""),
    ],
)
def test_a_null_loss_is_nan_only_in_a_line_of_training(row, more):
    assert json_losses("1 fit 2.5 null", "2 fit 1.5 null", row) == "1:2.5 2:1.5" + more


def test_a_loss_that_is_logged_only_at_times_is_not_nan_in_between():
    rows = [f"{step} fit {'null' if step % 2 else 1.5} null" for step in range(6)]
    assert json_losses(*rows) == "0:1.5 2:1.5 4:1.5"


def test_numbered_losses_from_two_kinds_of_line_get_a_notice():
    [notice] = read("student | loss: 2.5\nteacher | loss: 0.5\n" * 5).notices
    assert "student" in notice and "teacher" in notice
    assert not read("student | loss: 2.5\n" * 5).notices


@pytest.mark.parametrize(("counted", "total"), [(True, 5), (False, 3)])
def test_validation_batches_in_the_training_bar_are_no_steps(counted, total):
    text = ""
    for epoch in (0, 1):
        bar = f"Epoch {epoch}:  50%|##  | {{}}/{total} [00:01<00:01, 2.00it/s, loss={{}}, v_num=0]\n"
        text += "".join(bar.format(batch, batch + 0.5) for batch in (1, 2, 3))
        for batch in (1, 2):
            text += f"Validation:  50%|##  | {batch}/2 [00:01<00:01, 2.00it/s]\n"
            text += bar.format(3 + batch * counted, 3.5)
    assert read(text).get() == {1: 1.5, 2: 2.5, 3: 3.5, 4: 1.5, 5: 2.5, 6: 3.5}


@pytest.mark.parametrize("bar", ["", "  0%|   | 0/90 [00:00<?, ?it/s]\n"])
def test_the_trainers_dicts_go_before_a_models_own_prints(bar):
    dicts = [f"{{'loss': {loss}, 'learning_rate': 0.01, 'epoch': 0.1}}\n" for loss in (7.5, 6.5, 5.5)]
    prints = "total loss 0.25 in this forward pass\n" * 20
    assert list(read(bar + prints + prints.join(dicts) + prints).get().values()) == [7.5, 6.5, 5.5]


def test_a_rates_scope_may_stand_inside_its_name():
    log = read("step 1 loss 2.0 tokens_total_per_sec=800 tokens_per_rank_per_sec=200\n")
    assert (log.last("tokens_per_s"), log.last("tokens_per_s_per_device")) == (800, 200)
