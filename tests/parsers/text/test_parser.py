"""Input as it comes: in any chunks, as other programs save it, damaged, or past the limits."""

import random

import pytest

from parsers.detect import ReadOptions, choose_parser
from parsers.events import Readings
from parsers.formats import FORMATS
from parsers.lines.splitter import MAX_LINE_BYTES
from parsers.vocabulary import MAX_METRICS
from tests.parsers.reading import read

CLEAN = "Hello from rank 0 of 2 on node01\n"
CLEAN += "step 1/9 | loss 2.5 | 1,200 tok/s\nval loss 3.0\nstep 2/9 | loss 1.5 | 1,300 tok/s\n"
SAVED = {
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "stray bytes": CLEAN.encode().replace(b"\nstep", b"\n\xff\xe9 step"),
    "colours": CLEAN.replace("loss ", "\x1b[1;32mloss \x1b[0m").encode(),
    "NUL holes": b"\0" * 9000 + CLEAN.encode().replace(b"\nval", b"\n" + b"\0" * 5000 + b"val"),
    "no last newline": CLEAN.rstrip().encode(),
    "timestamps": "".join(f"2024-05-06T07:08:09.123Z {line}\n" for line in CLEAN.splitlines()).encode(),
    "syslog times": "".join(f"May  6 07:08:09 {line}\n" for line in CLEAN.splitlines()).encode(),
    "capitals": CLEAN.upper().encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_log_reads_as_the_clean_one(data):
    log, clean = read(data), read(CLEAN)
    assert clean.get() == {1: 2.5, 2: 1.5}
    assert (log.series, log.facts) == (clean.series, clean.facts)


def test_a_live_log_shows_its_first_step_at_once_but_not_half_a_line():
    parser = choose_parser("job.out", b"starting\n", ReadOptions())
    assert parser.feed(b"starting\nstep 1 loss 2.") == []
    assert [event.rows[0, -1] for event in parser.feed(b"5\nstep 2 lo") if isinstance(event, Readings)] == [
        2.5
    ]


def made_up_log(chance):
    """A few kinds of line in turn, with counters that mostly rise."""
    kinds = [
        "step {n}/50 loss {v} lr 0.01\n",
        "[rank {r}] Epoch {e} [{b}/5] loss: {v} (1.0) mem 2GB\n",
        "{r}: [default{e}]:2024-01-01 00:00:{b}0 iter {n} loss {v}\r\n",
        "\rEpoch {e}: 10%|█ | {b}/5 [00:01<00:02, 9.0it/s, loss={v}, val_loss={e}.5]",
        "\r 10%|█ | {n}/50 [00:01<00:02, 9.{b}it/s]\r   \r{{'loss': {v}, 'epoch': 0.{n}}}\n",
        "[batch={n}/50]:\n\t Train time/x: {b}\n\t Train loss/train/total: {v}\n\t Train y: 1.5\n",
        "Epoch {e} train loss {v}, val loss {v}\n",
        "{r}: " + "x" * 1012 + " step {b} loss\n{r}:  {v}\n",
        "step,loss\n{n},{v}\n",
        "{n}: loss {v}\n",
    ]
    between = [
        "val loss {v}\n",
        "Resuming from last.pt\n",
        "Training complete\n",
        "max_steps: {n}\n",
        "Epoch {e}\n",
    ]
    between += [
        "Hello from rank {r} of 4 on n1\n",
        "\n",
        "\0\0",
        "\x1b[0m",
        "\b\b",
        "é words\n",
        "loss: {v}\n",
    ]
    chosen, n, text = chance.sample(kinds, chance.randint(1, 3)), 0, ""
    for _ in range(chance.randrange(5, 45)):
        n = max(0, n + chance.choice([1] * 12 + [0, 0, -1, -7]))
        form = chance.choice(chosen if chance.random() < 0.8 else between)
        text += form.format(n=n, e=n // 5, b=n % 5, r=chance.randrange(2), v=round(chance.random(), 3))
    return text.encode()


@pytest.mark.parametrize("seed", range(4))
def test_any_split_into_chunks_gives_the_same_result(seed):
    chance = random.Random(seed)
    curves = 0
    for _ in range(40):
        data = made_up_log(chance)
        cuts = [chance.randrange(len(data)) for _ in range(chance.choice([1, 5, 60]))]
        whole = read(data)
        assert read(data, cuts=cuts).comparable() == whole.comparable(), (data, cuts)
        curves += bool(whole.get())
    assert curves > 30


FRAGMENTS = [
    b"nan",
    b"-inf",
    b"1e999",
    b"9" * 400,
    b",",
    b".",
    b"/",
    b"0/0",
    b"[",
    b"]",
    b"\r",
    b"\n",
    b"\xff",
    b"|",
    b"K",
]
FRAGMENTS += [
    b"rank ",
    b"step ",
    b"epoch ",
    b"loss",
    b"%|",
    b"2024-13-45 99:99:99",
    b"-",
    b";",
    b'"',
    b"\t",
    b"{",
    b"1,000",
]


def mutated(chance):
    data = bytearray(
        made_up_log(chance)[:600]
        if chance.random() < 0.5
        else (chance.choice(FORMATS).sample.encode() + b"\n") * 2
    )
    for _ in range(chance.randint(1, 8)):
        place = chance.randrange(len(data) + 1)
        data[place : place + chance.choice([0, 0, 1, 4])] = chance.choice(FRAGMENTS)
    return bytes(data)


def test_damaged_logs_never_raise_and_give_only_valid_steps():
    chance = random.Random(0)
    for _ in range(400):
        data = mutated(chance)
        patterns = chance.choice(
            [(), (), (r"(?P<step>\S+) (?P<total>\S+) (?P<rank>\S+)?.*?(?P<loss>\d\S*)",)]
        )
        for steps in read(data, patterns=patterns).series.values():
            assert all(0 <= step < 2**53 and step == int(step) for step in steps), data


@pytest.mark.parametrize(
    "piece",
    [
        "1",
        "1,",
        "1 ",
        " ",
        "a",
        "a/",
        "/a",
        "loss ",
        "step ",
        "[",
        "(",
        ".",
        "0:",
        "rank ",
        "{'loss': ",
        "it/s,",
        '"',
        ",",
        "--a ",
        "train ",
    ],
)
@pytest.mark.timeout(120)
def test_a_line_made_to_backtrack_does_not_hide_the_next(piece):
    line = "epoch 1 " + piece * (60_000 // len(piece))
    assert read(f"{line}\nstep 1 loss 2.0\nstep 2 loss 1.0\n").get() == {1: 2.0, 2: 1.0}


def test_deeply_nested_json_is_only_damage():
    assert read('{"a":' * 20_000 + '\n{"step": 1, "loss": 2.0}\n', "log.jsonl").get() == {1: 2.0}
    assert read('{\n "a": ' + "[" * 100_000 + "]", "state.json").notices


@pytest.mark.parametrize("cuts", [(), range(0, 600_000, 50_000)])
def test_a_line_past_the_limit_is_skipped_with_a_notice(cuts):
    log = read(
        "step 1 loss 2.0\nstep 7 loss 7.0" + " " * 2 * MAX_LINE_BYTES + "\nstep 2 loss 1.0\n", cuts=cuts
    )
    assert log.get() == {1: 2.0, 2: 1.0} and "longer than 256 kB" in log.notices.pop()


def test_metrics_past_the_limit_are_left_out_with_a_notice():
    log = read(
        "step 1 loss 2.0\n"
        + "".join(f"  m{n}: 1.5\n" for n in range(MAX_METRICS + 5))
        + "step 2 loss 1.0 lr 0.5\n"
    )
    assert (len(log.series), log.last("lr")) == (MAX_METRICS + 1, 0.5)
    assert "more than 2,000 metrics" in log.notices.pop()
