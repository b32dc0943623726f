"""In logs of every format, cuts change nothing, noise changes no curve, and shortcuts no result."""

import json
import random
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsers.formats import FORMATS
from parsers.text.line import hints, pairs, plans
from parsers.text.reader import LineReader
from parsers.text.series.steps import StepTracker
from tests.parsers.reading import read
from tests.parsers.tensorboard.test_parser import event, simple

seeded = settings(derandomize=True, max_examples=12, deadline=None, database=None)
STEPS = range(1, 61)


def loss_at(step):
    return round(3 - step / 41, 1 + step % 5)


# What a job prints at one step, and what it prints first.
PRINTS = {
    "terse": "iter {step}: loss {loss}, time 5{step}.1ms\n",
    "logger": "2025-03-04 10:{minute:02}:00,123 INFO step {step}/90 | loss={loss} top1={loss} | 900 tok/s\n",
    "ranks": "[default0]:step {step} loss {loss}\r\n[default1]:step {step} loss {loss}\r\n",
    "composer": "[batch={step}/90]:\n\t Train time/batch: {step}\n\t Train loss/train/total: {loss}\n",
    "json": '{{"step": {step}, "loss": {loss}, "note": "on the way to é"}}\n',
    "csv": "{step},{loss},0.001\n",
    "table": "| {step} | {loss} | 0.001 |\n",
    "tqdm": "\rEpoch 0:  5%|█ | {step}/90 [00:01<00:02, 9.0it/s, loss={loss}]\n",
    "trainer": "\r 5%|█ | {step}/90 [00:01<00:02, 1.0it/s]\r   \r{{'loss': {loss}, 'epoch': 0.5}}\n",
    "harness": '{{"event": "step", "time": {step}, "step": {step}, "loss": {loss}}}\n',
}
OPENINGS = {
    "csv": "step,loss,lr\n",
    "table": "| step | loss | lr |\n",
    "harness": '{"event": "start", "time": 0, "v": 1, "rank": 0, "world_size": 1, "host": "n", "pid": 1}\n',
}
SENTENCES = (
    "the the of and to is in that for it with was we this value step iteration epoch test train model, batch"
    ' loss 3 12, 0.5 (2) 2019 40% error run done naïve - said: it\'s "so"'
)
WORDS = SENTENCES.split()
NOISE = st.one_of(
    st.lists(st.sampled_from(WORDS[:14]), max_size=90).map(" ".join),
    st.lists(st.sampled_from(WORDS), max_size=60).map(lambda words: " ".join(["sample: so it goes", *words])),
    st.lists(st.sampled_from(WORDS), max_size=9).map(lambda words: " ".join(["It was the end of a", *words])),
    st.lists(st.from_regex(r"x[a-d]{1,6}=[0-9]{1,4}(\.[0-9]{1,3})?", fullmatch=True), max_size=6).map(
        " ".join
    ),
    st.integers(0, 1 << 47).map("node01:42:43 [3] NCCL INFO comm {:#x} rank 0 nranks 1".format),
    st.sampled_from(
        [
            "one step forward, and two back is the way",
            "/opt/lib/utils.py:61: UserWarning: 3 workers are too many",
            "wandb: 2.5 MB of 9.1 MB uploaded",
            "=" * 40,
            "\x1b[0m\0\0",
        ]
    ),
).filter(lambda line: not any(f"loss {word}" in line for word in WORDS if word[0] in "(0123456789"))


def steps_of(kind):
    prints = [PRINTS[kind].format(step=step, loss=loss_at(step), minute=step - 1) for step in STEPS]
    return [OPENINGS.get(kind, "") + prints[0], *prints[1:]]


def files():
    records = [{"step": step, "loss": loss_at(step)} for step in STEPS]
    yield "trainer_state.json", json.dumps({"log_history": records}, indent=2).encode()
    events = (event(step, simple("loss", loss_at(step)), simple("lr", 0.5)) for step in STEPS)
    yield "events.out.tfevents.1", b"".join(events)
    yield from ((f"{kind}.log", "".join(steps_of(kind)).encode()) for kind in PRINTS)
    yield from ((f"{each.name}.out", f"{each.sample}\n".encode() * 3) for each in FORMATS)


FILES = dict(files())


@pytest.mark.parametrize("name", FILES)
@seeded
@given(st.lists(st.floats(0, 1), min_size=1, max_size=40))
def test_a_log_cut_at_any_bytes_reads_as_the_whole(name, shares):
    data = FILES[name]
    whole = read(data, name)
    assert whole.series
    assert read(data, name, [int(share * len(data)) for share in shares]).comparable() == whole.comparable()


@pytest.mark.parametrize("kind", PRINTS)
@seeded
@given(st.lists(st.tuples(st.sampled_from(STEPS), NOISE), min_size=1, max_size=30))
def test_lines_of_noise_between_the_steps_do_not_change_the_curve(kind, noise):
    steps = steps_of(kind)
    for step, line in noise:
        steps[step - 1] += f"{line}\n"
    log = read("".join(steps))
    assert (log.get(), log.attempts) == ({step: loss_at(step) for step in STEPS}, 1)


NAMES = [f"acc_{letter}" for letter in "abcdefgh"]
NAMES += [
    "a_loss",
    "b_loss",
    "top1",
    "top5",
    "lr",
    "val_acc",
    "val_loss",
    "reward",
    "episode",
    "epoch",
    "mem",
]
NAMES += ["time", "norm", "tokens_per_s", "train/x", "best", "val", "world_size", "top1 acc", "mse", "ts"]


def many_tasks(chance):
    """Lines with a few of many metrics: beside the loss, below it, and with a step of their own."""
    sep, tie, quote = chance.choice(
        [(" ", "=", ""), (" | ", ": ", ""), (" | ", " ", ""), (", ", ": ", '"'), (", ", ": ", "'")]
    )
    names = NAMES[:8] + chance.sample(NAMES[8:], 4)
    for step in accumulate(chance.choice([1] * 150 + [-20]) for _ in range(200)):
        counted = {"step": step + 100, "loss": chance.choice([loss_at(step % 99)] * 30 + ["null"])}
        for head in [counted, *chance.sample([{}, {"step": step + 100}, None, None, None], 1)]:
            values = {name: round(chance.random(), chance.randint(1, 3)) for name in chance.sample(names, 5)}
            line = sep.join(
                f"{quote}{name}{quote}{tie}{value}" for name, value in ((head or {}) | values).items()
            )
            yield "" if head is None else f"{{{line}}}\n" if quote else f"{line}\n"


@pytest.mark.parametrize("seed", range(12))
def test_lines_read_the_same_with_their_plain_metrics_taken_out(seed, monkeypatch):
    text = "".join(many_tasks(random.Random(seed)))
    taken, take_out = [], pairs.PlainPairs.take_out
    monkeypatch.setattr(pairs.PlainPairs, "take_out", lambda *given: taken.append(1) or take_out(*given))
    quick, in_pieces = read(text), read(text, cuts=range(0, len(text), 997))
    monkeypatch.setattr(pairs.PlainPairs, "note", lambda *_: None)
    assert taken and quick.comparable() == in_pieces.comparable() == read(text).comparable()


@pytest.mark.parametrize("kind", sorted(PRINTS.keys() - {"harness"}))
def test_steps_read_the_same_one_by_one(kind, monkeypatch):
    draws = "".join(f"\rLoading:  5%|█ | {count}/80 [00:01<00:02, 9.0it/s]" for count in range(30))
    text = "".join([*steps_of(kind), draws, "\n", *steps_of(kind)[50:]])
    quick = read(text)
    monkeypatch.setattr(StepTracker, "add_steady", lambda *_: None)
    monkeypatch.setattr(LineReader, "_is_amid_draws", lambda *_: False)
    assert quick.get() and quick.comparable() == read(text).comparable()


@pytest.mark.parametrize("sample", [sample for each in FORMATS for sample in each.statements.values()])
def test_the_hints_hide_no_formats_statement(sample):
    assert hints.hints_of(sample.encode().translate(plans.TO_SHAPE)) & hints.STATEMENT


@pytest.mark.parametrize(
    "line",
    [
        "t=1 c=g.0 c=3",
        "p=acc_h=8 ss=3 acc_h=0",
        "step=43 top1 acc=3 a=1",
        "step=244 a=0.4",
        "step=43,'train_loss':2,train_runtime:3",
        "step=244 x=1 y=2",
    ],
)
def test_names_that_depend_on_their_line_are_not_taken_out_of_it(line, monkeypatch):
    text = "".join(f"step={step} loss=2.5 a=1 b=2\n" for step in range(1, 43))
    text += f"c=1 d=2 e1=3 f=4\nstep=43 loss=2.5 a=1.5 b=2\n{line}\n"
    whole = read(text)
    monkeypatch.setattr(pairs, "_USUAL_LAYOUTS", 0)
    assert read(text).comparable() == whole.comparable()
