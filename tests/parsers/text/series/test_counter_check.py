"""The step counter is the number that behaves as one."""

import pytest

from tests.parsers.reading import read


def log_of(form, count=12):
    lines = (form.format(n=n, tens=10 * n, odd=n**3 * 37 % 101, fours=n // 4) for n in range(1, count + 1))
    text = "".join(f"{line}\n" for line in lines)
    log = read(text)
    assert read(text, cuts=range(1, len(text), 23)).comparable() == log.comparable()
    return log


@pytest.mark.parametrize(
    "form",
    [
        "INFO [{tens}] lr=0.1, loss=2.5",
        "#{tens} loss 2.5",
        "tick {tens} loss 2.5 tokens {n}000",
        "Batch 0/{tens} loss 2.5",
        "(1/8) Epoch 1, batch {tens}, loss 2.5",
        "steps {odd} episode {tens} loss 2.5",
        "iter {tens} step {fours} loss 2.5",
        "1epoch:train:{n}-{tens}batch: loss=2.5",
        "[token={n}000/99000]:\n  time/batch: {tens}\n  loss: 2.5",
    ],
)
def test_the_number_that_rises_evenly_is_the_step(form):
    log = log_of(form)
    assert (list(log.get()), log.facts["step_unit"], log.attempts) == (list(range(10, 130, 10)), "step", 1)


@pytest.mark.parametrize(
    "form",
    ["tokens {tens} loss 2.5", "elapsed {tens} loss 2.5", "hits {odd} loss 2.5", "shard {fours} loss 2.5"],
)
def test_a_number_that_counts_something_else_is_not_the_step(form):
    log = log_of(form)
    assert (len(log.get()), log.facts["step_unit"]) == (12, "reading")


def test_a_counter_that_stands_still_is_dropped_with_a_notice():
    log = log_of("step 0 loss 2.5")
    assert (len(log.get()), log.facts["step_unit"]) == (12, "reading")
    assert "`step`" in log.notices.pop()


def test_a_counter_that_many_ranks_repeat_is_kept_once_it_moves():
    log = read("".join(f"step {step} loss 2.5\n" * 16 for step in (1, 2, 3)))
    assert (list(log.get()), log.notices) == ([1, 2, 3], set())


def test_the_jobs_own_step_is_kept_beside_a_faster_counter():
    assert list(log_of("global_step {fours} batch {n} loss 2.5").get()) == [0, 1, 2, 3]


@pytest.mark.parametrize("first", [250, 20_250])
def test_a_rounded_counter_gives_each_line_its_step(first):
    steps = range(first, first + 6000, 250)
    printed = (step if step < 1000 else f"{int(step / 1000 + 0.5)}K" for step in steps)
    log = read("".join(f"step:{step} loss:2.5\n" for step in printed))
    assert (len(log.get()), list(log.get())[-20:]) == (24, list(steps)[-20:])


def test_a_step_in_brackets_outgrows_the_form_of_a_launchers_label():
    steps = range(7000, 13000, 1000)
    assert list(read("".join(f"[{step}] loss 2.5\n" for step in steps)).get()) == list(steps)


@pytest.mark.parametrize(
    "form", ["[{tens}] loss=2.5\nStep: {tens}/500", '{{"step": {n}, "max_steps": 500, "loss": 2.5}}']
)
def test_the_total_may_stand_apart_from_the_counter(form):
    assert log_of(form).facts["total_steps"] == 500


def test_a_total_that_rises_is_no_total():
    assert "total_steps" not in log_of("step {n} total_steps {n} loss 2.5").facts


@pytest.mark.parametrize(
    "form",
    [
        "=== Step {tens}/500 ===\nPreparing the batch\nResults:\n  Loss: 2.5",
        "--------------\n| loss | 2.5 |\n| step | {tens} |\n--------------",
        "Loss after {tens} steps: 2.5",
        "步数: {tens}, 训练损失: 2.5\n验证集Loss: 3.5",
    ],
)
def test_the_step_is_found_where_it_does_not_stand_before_the_loss(form):
    assert log_of(form).get() == dict.fromkeys(range(10, 130, 10), 2.5)


def test_a_step_that_follows_each_loss_is_not_given_to_the_next():
    assert log_of("loss: 2.5\nsaved step {tens}\nsleeping").facts["step_unit"] == "reading"


def test_an_epochs_average_does_not_take_the_last_batch_as_its_step():
    log = log_of("Epoch {n}\nBatch 40 of 90\nBatch 80 of 90\nAverage training loss: 2.5")
    assert (list(log.get()), log.facts["step_unit"], log.notices) == (list(range(1, 13)), "epoch", set())


def test_the_number_of_a_process_does_not_pass_for_the_step():
    log = read("".join(f"id {rank} step {step} loss 2.5\n" for step in (1, 2, 3) for rank in range(64)))
    assert (list(log.get()), log.notices, log.attempts) == ([1, 2, 3], set(), 1)


def test_a_counter_that_is_named_otherwise_on_one_line_does_not_stand_still():
    log = read("".join(f"step: {step} loss: 2.5\n" for step in range(1, 15)) + "final step: 15 loss: 1.5\n")
    assert (log.get()[15], log.notices) == (1.5, set())
