import pytest

from tests.parsers.reading import read


@pytest.mark.parametrize(
    "line",
    [
        "RuntimeError: HIP out of memory. Tried to allocate 3.00 GiB",
        "The worker was ended as its memory used=90.5GB is more than the limit of a task",
        "ValueError: loss 7.5 at step 1",
        "sample: In step 1 the shop made a loss of 20.5 and then closed",
        "Step 1: we see that the loss is 20.5 for the shop",
        "Step 1: loss = 500 - 450 = 50",
        "sample: Step 1: add 2 cups of flour. iteration 7 gives x = 2.5",
        "eta 2 days, 3:04:05",
        "wandb: loss 0.5",
    ],
)
def test_a_sentence_a_sample_or_an_error_between_steps_gives_no_reading(line):
    log = read("".join(f"step {step} loss 2.5\n{line}\n{line}\n" for step in range(5, 10)))
    assert (log.series, log.attempts) == ({(0, "loss"): dict.fromkeys(range(5, 10), 2.5)}, 1)


@pytest.mark.parametrize(
    "form",
    [
        "The loss of the model at step {} is what we see here, loss: 2.5",
        "step {} loss 2.5 | eta: 3 days, 1:00:00",
        "step {} loss 2.5 sample: and then the 3 bears had a loss of 7",
        '{{"step": {}, "text": "it was the first of 3 days that we had to be in", "loss": 2.5}}',
        '{{"step": {}, "text": "In step 9, we compute loss = 0.25 and lr = 0.1.", "loss": 2.5}}',
        'step={} loss=2.5 text="In step 9, we compute loss = 0.25 and lr = 0.1."',
        "step={} loss=2.5 sample: In step 9, we compute loss = 0.25 and lr = 0.1.",
    ],
)
def test_the_loss_is_read_from_among_words(form):
    log = read("".join(form.format(step) + "\n" for step in (1, 2, 3)))
    assert log.series == {(0, "loss"): {1: 2.5, 2: 2.5, 3: 2.5}}


def test_an_escaped_quote_does_not_end_a_sample():
    line = '{{"step": {0}, "loss": 2.5, "text": "and then he said \\"go\\", score: 7.5, to all"}}\n'
    log = read("".join(map(line.format, (1, 2))))
    assert ({name for _, name in log.series}, log.damaged) == ({"loss"}, 0)


def test_a_sentence_with_a_comma_does_not_replace_a_tables_header():
    assert read("step,loss\n1,2.5\nIt took a step forward, and then it was gone\n2,2.0\n").get() == {
        1: 2.5,
        2: 2.0,
    }


def test_an_id_is_no_part_of_a_name_and_a_host_keeps_its_own():
    text = "rank 0 of 2 on a3f2b1c4d5e6\nstep 1 loss 2.5 job 3fa2b1c4-77aa-4bcd-9e01-0123456789ab wait=0.5\n"
    log = read(text)
    assert (log.get("wait"), log.hosts) == ({1: 0.5}, {0: "a3f2b1c4d5e6"})


def test_a_colour_code_in_a_json_string_is_no_reading():
    log = read('{"step": 1, "loss": 2.5, "note": "\\u001b[32mfine\\u001b[0m"}\n')
    assert {name for _, name in log.series} == {"loss"}
