"""Scripts' own print statements, read without a named format."""

import math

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
def test_reads_the_step_and_loss_of_a_scripts_own_print(form):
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
def test_a_line_that_only_resembles_training_gives_no_reading(line):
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


def test_json_lines_skip_and_count_a_torn_record():
    text = (
        '{"step": 1, "loss": 2.0, "time": 1700000000.5}\n{"step": 2, "loss": 1.\n{"step": 3, "loss": 1.0}\n'
    )
    log = read(text, "log.jsonl")
    assert (log.get(), log.damaged, log.times[0, "loss"][1]) == ({1: 2, 3: 1}, 1, 1700000000.5)
