"""The shortcuts for lines that never share a shape give the results of the plain path."""

import json
import random
import re
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsers.text import reader
from parsers.text.line import cells, hints, noise, pairs, plans
from parsers.text.line.layout import Dialect
from tests.parsers.reading import read
from tests.parsers.test_properties import NAMES, STEPS, WORDS, loss_at, seeded, steps_of


def sparse_rows(chance):
    delimiter, names = chance.choice(",,\t;"), [*NAMES[:8], *chance.sample(NAMES, 4)]
    chance.shuffle(names)
    yield delimiter.join(["step", "loss", *names])
    odd = ["nan", "5%", "1,200", '"0,5"', "best", "val", "1750000000", "7", "1e-05", " "]
    for step in accumulate(chance.choice([1] * 150 + [0] * 9 + [-20]) for _ in range(200)):
        values = [chance.choice([*[f"{chance.random():.2f}"] * 30, chance.choice(odd)]) for _ in names]
        loss = chance.choice([str(loss_at(step % 99))] * 9 + [""])
        yield delimiter.join([str(step + 100), loss, *(chance.choice([each, "", ""]) for each in values)])


@pytest.mark.parametrize("seed", range(12))
def test_rows_read_the_same_with_their_plain_metrics_taken_out(seed, monkeypatch):
    text = "\n".join([*sparse_rows(random.Random(seed)), ""])
    taken, take_out = [], cells.PlainCells.take_out
    monkeypatch.setattr(
        cells.PlainCells, "take_out", lambda *given: taken.append(row := take_out(*given)) or row
    )
    quick, in_pieces = read(text), read(text, cuts=range(0, len(text), 997))
    monkeypatch.setattr(pairs.PlainPairs, "note", lambda *_: None)
    assert any(taken) != (";" in text)
    assert quick.comparable() == in_pieces.comparable() == read(text).comparable()


def with_lists(chance, step):
    style, separator = chance.choice(["{:7.4f}", "{}", "{:.2e}"]), chance.choice([", ", " "])
    floats = separator.join(style.format(chance.gauss(0, 9)) for _ in range(chance.randint(1, 6)))
    line = f"step {step} loss {loss_at(step)}"
    return chance.choice(
        [
            f"{line}\nlogits: tensor([{floats}], device='cuda:0')\n",
            f"{line}\n[[{floats},\n  {floats}]]\nacc=0.5\n",
            f"{line} gates [{floats} ] lr [{floats}] 900 tok/s\n",
            f"{line} {floats} acc\n",
            f"step {step} loss [{floats}]\n",
            f"{line}\nval_loss: {floats}\n",
        ]
    )


def with_samples(chance, step):
    sample = " ".join(chance.choices([*WORDS, "loss 1.5", "\n", "\\"], k=chance.randint(0, 30)))
    line = json.dumps({"step": step, "text": sample, "loss": loss_at(step), "scores": [0.5, -step / 7, 2.5]})
    return chance.choice([line] * 9 + [line[:-9], line.replace(" the ", " \\the\t\\q ")]) + "\n"


@pytest.mark.parametrize("printer", [with_lists, with_samples])
@pytest.mark.parametrize("seed", range(6))
def test_lines_read_the_same_with_their_lists_and_samples_replaced(printer, seed, monkeypatch):
    chance = random.Random(seed)
    text = "".join(printer(chance, step) for step in STEPS) + "Training finished: [1.5, 2.5, 3.5]\n"
    quick = read(text)
    monkeypatch.setattr(plans.PlanCache, "made_alike", lambda *_: None)
    assert quick.get() and quick.comparable() == read(text).comparable()


def test_lists_of_floats_share_one_analysis(monkeypatch):
    analysed, analyse = [], plans.analyse
    monkeypatch.setattr(plans, "analyse", lambda *given: analysed.append(1) or analyse(*given))
    chance = random.Random(0)
    lists = {step: [1.5, *(chance.gauss(0, 9) for _ in range(9))] for step in STEPS}
    log = read("".join(f"step {step} loss 2.5 gates {floats}\n" for step, floats in lists.items()))
    assert log.get("gates") == dict.fromkeys(STEPS, 1.5) and len(analysed) <= 2


@pytest.mark.parametrize(("text", "steps"), [("so it goes on", 4), ("this is a test", 3)])
def test_a_null_loss_is_nan_only_beside_the_same_text(text, steps):
    records = [{"step": step, "loss": 2.5, "text": "so it goes on"} for step in (1, 2, 3)]
    records.append({"step": 4, "loss": None, "text": text})
    assert len(read("".join(f"{json.dumps(record)}\n" for record in records)).get()) == steps


SIGNS = ["0", "0.0", "0:", ":", "/s", "%|", "[=", "=", "e", "é", "-", "NCCL INFO", "0x0", "Value", "so"]
HINTED = re.findall(r"\w+", " ".join(hints.PATTERNS.values()))
PIECES = st.tuples(st.sampled_from(SIGNS) | st.sampled_from(SIGNS + HINTED), st.sampled_from(["", " ", " "]))


@settings(seeded, max_examples=60)
@given(st.lists(st.lists(PIECES, min_size=1, max_size=4), min_size=10, max_size=40))
def test_what_is_noise_in_a_chunk_is_noise_on_its_own(lines):
    shapes = {"".join(map("".join, pieces)).encode() for pieces in lines}
    found = noise.find_noise(shapes | {b"so it goes", b"so 0 go"})
    assert b"so it goes" in found.sure and b"so 0 go" in found.unless_rows
    for shape in found.sure | found.unless_rows:
        assert plans.PlanCache(Dialect()).plan(shape, shape, in_record=False) is plans.NOTHING


@pytest.mark.parametrize("seed", range(8))
def test_prose_reads_the_same_without_its_shortcuts(seed, monkeypatch):
    chance = random.Random(seed)
    words = [word for word in (*WORDS[:20], *NAMES) if "loss" not in word]
    words += ["5", "7", "0.5", "= 9", "5/9", "it", "per s", "MB"] * 2
    text = "".join(
        step + "".join(" ".join(chance.choices(words, k=chance.randint(1, 5))) + "\n" for _ in range(9))
        for step in steps_of(chance.choice(["terse", "table", "composer"]))
    )
    quick = read(text)
    monkeypatch.setattr(plans, "may_give_a_reading", lambda *_: True)
    monkeypatch.setattr(reader, "_MUCH_NOISE", -1)
    assert quick.get() and quick.comparable() == read(text).comparable()
