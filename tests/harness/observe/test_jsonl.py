"""What reaches the log, and in what form."""

import math
import os
import random
import threading

import pytest

from harness.jsonl.masking import mask
from harness.jsonl.writer import LogWriter
from harness.observe.thinning.steps import StepThinner
from tests.harness.jobs import read_records, wait_until


def thinned(losses, every=10):
    thinner = StepThinner(every)
    steps = [{"event": "step", "step": n, "loss": loss, "tokens": n} for n, loss in enumerate(losses, 1)]
    return [record for step in steps for record in thinner.feed(step)] + thinner.finish()


def test_log_every_writes_one_step_in_n_and_the_last_with_tokens_per_step():
    noise = random.Random(0)
    records = thinned([2 + 9 * 0.8**n + noise.gauss(0, 0.05) for n in range(1005)])
    assert [record["step"] for record in records] == [*range(10, 1001, 10), 1005]
    assert records[0]["tokens"] == 5.5


def test_log_every_keeps_the_peak_of_vram():
    thinner = StepThinner(3)
    steps = [{"event": "step", "step": n, "vram_bytes": vram} for n, vram in enumerate([1, 9, 2], 1)]
    assert [record["vram_bytes"] for step in steps for record in thinner.feed(step)] == [9]


@pytest.mark.parametrize("every", [2, 3, 10])
def test_log_every_keeps_a_spike_and_the_first_nan_at_their_own_steps(every):
    losses = [2.0] * 16 + [9.0] + [2.0] * 19 + [math.nan] * 24
    kept = {record["step"]: record["loss"] for record in thinned(losses, every)}
    assert sorted(step for step in kept if step % every) == [17, 37]
    assert kept[17] == 9.0
    assert math.isnan(kept[37])


@pytest.mark.parametrize(
    ("given", "logged"),
    [
        ("--hf_token X --lr 1", "--hf_token *** --lr 1"),
        ("--wandb-api-key=X", "--wandb-api-key=***"),
        ("logger.password=X db=postgres://me:X@host/db", "logger.password=*** db=postgres://***@host/db"),
        ("--override=auth.secret=X --accessToken X", "--override=auth.secret=*** --accessToken ***"),
        (f"--login hf_{'a' * 34}", "--login ***"),
        ("--max_tokens 9 --tokenizer gpt2 --use_auth_token --lr 1", None),
    ],
)
def test_secrets_on_the_command_line_are_masked(given, logged):
    assert mask(given.split()) == (logged or given).split()


def test_a_beat_passes_a_record_that_waits_for_a_hung_device(tmp_path):
    device, path = threading.Event(), tmp_path / "rank0.jsonl"
    log = LogWriter()
    log.open(path, pytest.fail, "start")
    log.write("step", step=1, loss=lambda: device.wait() and -math.inf, lr=lambda: 1 / 0)
    log.write_now("beat", step=0, stack=os.fsdecode(b"caf\xe9.py"))
    wait_until(lambda: path.exists() and len(read_records(path)) == 2)
    device.set()
    log.close()
    _, beat, step = read_records(path)
    assert (beat["stack"], step["loss"], "lr" in step) == ("caf?.py", "-inf", False)


def test_writing_goes_on_when_the_disk_comes_back(tmp_path):
    errors, path = [], tmp_path / "later/rank0.jsonl"
    log = LogWriter()
    log.open(path, errors.append, "start")
    wait_until(lambda: errors)
    path.parent.mkdir()
    log.write("step", step=2)
    log.close()
    assert read_records(path)[0]["step"] == 2


@pytest.mark.parametrize(("name", "kept"), [("eval_loss", 9), ("Loss/val", 9), ("interval_loss", 1)])
def test_log_every_keeps_each_evaluation_loss_under_any_usual_name(name, kept):
    thinner, written = StepThinner(10), []
    for step in range(1, 10):
        written += thinner.feed({"event": "step", "step": step})
        written += thinner.feed({"event": "metrics", "step": step, "metrics": {name: 1.0}})
    assert sum(record["event"] == "metrics" for record in written + thinner.finish()) == kept
