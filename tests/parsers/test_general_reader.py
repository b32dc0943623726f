"""Home-made prints, read with no format of their own."""

import math
from datetime import datetime, timezone

import pytest

from tests.parsers.reading import read

PRINTS = [
    "step {s} loss {v}",
    "step: {s}, loss: {v}",
    "STEP={s} LOSS={v}",
    "iter {s}: loss {v}, time 52.5ms",
    "(step=000{s}) Train Loss: {v}, Train Steps/Sec: 1.46",
    "[{s}/900] loss = {v}",
    "Iteration {s} | train_acc : 1.5 % | train_loss : {v}",
    "{{'step': {s}, 'loss': {v}}}",
    '{{"global_step": {s}, "train/loss": {v}, "note": "fine"}}',
    '{{"step": {s}.0, "train": {{"loss": "{v}"}}}}',
    "INFO:tensorflow:loss = {v}, step = {s} (19.2 sec)",
    "Epoch 1, Step {s}, Loss: tensor({v}, device='cuda:0', grad_fn=<NllLossBackward0>)",
    "Average loss at step {s} : {v}",
    "I0101 10:00:00.123456  1234 solver.cpp:228] Iteration {s}, loss = {v}",
    "step {s} | loss_cls: 0.1 | loss scale: 1024.0 | total_loss: {v} | best_loss: 0.01",
    "step {s} - loss {v} (9.99) - val_acc 0.5",
    "step{s} loss：{v}，lr：0.1",
    "Step {s}/900; acc: 4.5; xent: {v};",
    "Steps:  5%|▌   | {s}/900 [00:10<10:00,  1.2s/it, lr=0.0001, step_loss={v}]",
    "(worker pid=77) updates {s} loss {v}",
]


@pytest.mark.parametrize("form", PRINTS)
def test_reads_the_step_and_loss_of_a_home_made_print(form):
    text = "".join(form.format(s=step, v=loss) + "\n" for step, loss in ((10, 2.5), (20, 1.25), (130, 0.125)))
    assert read(text, named_formats=False).get() == {10: 2.5, 20: 1.25, 130: 0.125}


@pytest.mark.parametrize(
    "line",
    [
        "9 packets transmitted, 0 received, 100% packet loss, time 8012ms",
        "hop 3 loss: 12.5% avg 20.1 ms",
        "step 3: path loss 80.5 dB",
        "OVERFLOW! Skipping step. Attempted loss scale: 65536, reducing to 32768",
        "Namespace(epochs=3, loss=0.5, lr=0.1)",
        "  setup_files .......... {'a.yml': 'train_iters: 900, loss: 0.5, lr: 0.1'}",
        "aux_loss: 0.01",
        "saved /ckpt/run/model--val_loss=0.25-step=47.ckpt",
        "Best model saved at step 40 with loss 0.25",
        "    print(f'step {step} loss {loss:.4f}'); loss = 0.5",
        "Avg generation throughput: 32.7 tokens/s, GPU memory used: 3.5 GiB",
        "Step 3/10 : RUN pip install torch",
    ],
)
def test_a_look_alike_gives_no_reading(line):
    log = read(line + "\n")
    assert (log.series, log.facts) == ({}, {})


def test_every_other_number_becomes_a_metric_under_its_own_name():
    log = read("step 1 | loss 2.0 | Acc@1 10.5 | Acc@5 30.5 | seen 1.5K | tokens 512 | ppl 1,204.5\n")
    assert {name: values[1] for (_, name), values in log.series.items()} == {
        "loss": 2.0, "acc@1": 10.5, "acc@5": 30.5, "seen": 1500, "printed_tokens": 512, "ppl": 1204.5,
    }  # fmt: skip


def test_lines_that_differ_only_in_a_names_digit_are_different_metrics():
    log = read("step 1 loss 2.0\n  layer1/norm: 0.5\n  layer2/norm: 0.7\n")
    assert (log.last("layer1/norm"), log.last("layer2/norm")) == (0.5, 0.7)


@pytest.mark.parametrize(
    ("printed", "name", "value"),
    [
        ("37.2k tok/s", "tokens_per_s", 37_200),
        ("tok/s 1200", "tokens_per_s", 1200),
        ("tokens/sec/GPU: 900", "tokens_per_s_per_device", 900),
        ("150.5 img/s", "samples_per_s", 150.5),
        ("dt: 250ms", "step_s", 0.25),
        ("4.0it/s", "step_s", 0.25),
        ("gpu_mem=2GiB", "vram_bytes", 2 * 2**30),
        ("max memory: 30000000, memory: 20000000", "vram_bytes", 2e7),
        ("Peak mem (MB): 1,500", "vram_bytes", 1.5e9),
        ("learning rate: 3e-4", "lr", 3e-4),
        ("gnorm 1.5", "grad_norm", 1.5),
    ],
)
def test_a_known_quantity_is_converted_from_its_unit(printed, name, value):
    assert read(f"step 1 loss 2.0 {printed}\n").last(name) == pytest.approx(value)


@pytest.mark.parametrize("printed", ["memory: 4096", "cpu mem: 3.5GB", "mem: 60%", "free memory 3GB"])
def test_memory_of_unknown_unit_or_kind_is_not_vram(printed):
    assert read(f"step 1 | loss 2.0 | {printed}\n").last("vram_bytes") is None


def test_only_a_loss_that_is_nan_is_nan():
    log = read(
        "step 1 loss 2.0 (+nanz) step_avg:nanms number of nan iterations: 0\n"
        "step 2 loss nan\nstep 3 loss inf\n"
    )
    assert log.get()[1] == 2.0 and math.isnan(log.get()[2]) and log.get()[3] == math.inf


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


def test_an_estimate_printed_first_gives_way_to_the_finer_series():
    log = read("step 0: train loss 6.5, val loss 6.25\niter 0: loss 6.0\niter 10: loss 5.0\n")
    assert (log.get(), log.get("eval_loss")) == ({0: 6.0, 10: 5.0}, {0: 6.25})


def test_epoch_lines_are_the_curve_where_nothing_is_finer():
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


@pytest.mark.parametrize(
    "stamp",
    [
        "2024-03-04 15:06:07",
        "[2024-03-04T15:06:07Z]",
        "03/04/2024 03:06:07 PM",
        "2024-03-04T17:06:07.000+02:00",
    ],
)
def test_a_timestamp_gives_the_readings_time_and_no_metric(stamp):
    log = read(f"{stamp} step 1 loss 2.0\n")
    assert log.times == {(0, "loss"): {1: datetime(2024, 3, 4, 15, 6, 7, tzinfo=timezone.utc).timestamp()}}


def test_a_total_from_start_up_counts_until_the_steps_pass_it():
    assert read("max_steps: 1,000\nstep 1 loss 2.0\n").facts["total_steps"] == 1000
    assert (
        "total_steps"
        not in read("max_steps: 2\n" + "".join(f"step {s} loss 2.0\n" for s in range(1, 5))).facts
    )


def test_a_run_is_finished_only_if_no_training_follows_the_word():
    done = "step 1 loss 2.0\nTraining complete\n"
    assert read(done).facts["outcome"] == "finished"
    assert "outcome" not in read(done + "step 2 loss 1.0\n").facts
