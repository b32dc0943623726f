import random
import struct

import pytest

from parsers.formats import FORMATS
from parsers.tensorboard.tfrecords import masked_crc
from tests.parsers.reading import read

NAME = "events.out.tfevents.1.host"


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def nested(number, body):
    return bytes([number << 3 | 2]) + varint(len(body)) + body


def record(data):
    length = struct.pack("<Q", len(data))
    return length + struct.pack("<I", masked_crc(length)) + data + bytes(4)


def event(step, *values):
    summary = b"".join(nested(1, value) for value in values)
    return record(
        struct.pack("<Bd", 9, 1000.0 + step) + (b"\x10" + varint(step) if step else b"") + nested(5, summary)
    )


def simple(tag, value):
    return nested(1, tag.encode()) + struct.pack("<Bf", 0x15, value)


def tensor(tag, value):
    return (
        nested(1, tag.encode())
        + nested(8, b"\x08\x01\x12\x00" + nested(4, struct.pack("<f", value)))
        + nested(9, b"meta")
    )


def test_reads_what_torchs_writer_wrote(tmp_path):
    pytest.importorskip("tensorboard")
    torch = pytest.importorskip("torch")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        for step in (0, 1, 200, 70_000):
            writer.add_scalar("Loss/train", step / 4, step, walltime=5.0)
            writer.add_scalar("Loss/val", step / 2, step, new_style=True)
            writer.add_scalar("acc", step / 8, step, new_style=True, double_precision=True)
            writer.add_histogram("weights", torch.arange(50.0), step)
            writer.add_text("note", "text", step)
    log = read(next(tmp_path.iterdir()).read_bytes(), "renamed.0")
    assert {name: values[200] for (_, name), values in log.series.items()} == {
        "loss": 50,
        "eval_loss": 100,
        "acc": 25,
    }
    assert (list(log.get()), log.times[0, "loss"][0], log.damaged) == ([0, 1, 200, 70_000], 5.0, 0)


def sample():
    events = [event(step, simple("aux_loss", 9)) for step in range(3)]
    events += [
        event(s, simple("train/loss", s), tensor("m1", 2 * s), simple("m2", 3 * s)) for s in range(120, 140)
    ]
    return b"".join(events)


def test_the_total_loss_is_chosen_even_if_it_comes_late():
    data = sample()
    log = read(data, NAME, cuts=[150])
    assert (log.get()[130], log.get("m1")[130], log.get("m2")[130]) == (130, 260, 390)
    assert (log.get("aux_loss"), min(log.get())) == ({0: 9, 1: 9, 2: 9}, 120)


def test_goes_on_after_damage_and_past_a_huge_record():
    data = (
        event(1, simple("loss", 3)) + b"\xff" * 50 + record(bytes(2 << 20)).replace(b"\0" * 16, b"\x09" * 16)
    )
    log = read(data + event(2, simple("loss", 2)), NAME, cuts=[70, 100_000])
    assert (log.get(), log.damaged) == ({1: 3, 2: 2}, 1)


def test_any_split_of_a_file_even_a_damaged_one_reads_the_same():
    chance = random.Random(0)
    for _ in range(150):
        data = bytearray(sample())
        for _ in range(chance.randrange(4)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        cuts = [chance.randrange(len(data)) for _ in range(chance.randrange(1, 9))]
        assert read(bytes(data), NAME, cuts).comparable() == read(bytes(data), NAME).comparable()


@pytest.mark.parametrize("tag", [tag for named in FORMATS for tag in named.skipped_tags.values()])
def test_a_tag_that_a_format_skips_gives_no_series(tag):
    log = read(event(1, simple(tag, 1.0), simple("accuracy", 0.5)), "events.out.tfevents.1")
    assert list(log.series) == [(0, "accuracy")]


@pytest.mark.parametrize(
    ("tags", "readings"),
    [
        (
            {"loss_metrics/global_max_loss": 4, "loss_metrics/global_avg_loss": 3, "throughput(tps)": 900}
            | {"memory/max_active(GiB)": 1, "memory/max_reserved(GiB)": 2, "memory/max_reserved(%)": 9}
            | {"time_metrics/end_to_end(s)": 0.5, "time_metrics/data_loading(s)": 0.25}
            | {"validation_metrics/loss": 5, "validation_metrics/throughput(tps)": 70},
            {"loss": 3, "eval_loss": 5, "tokens_per_s_per_device": 900, "tokens_per_s": None}
            | {"vram_bytes": 2 * 2**30, "step_s": 0.5, "data_s": 0.25},
        ),
        (
            {"learning-rate": 0.5, "z_loss": 1, "lm loss": 3, "loss-scale": 8, "grad-norm": 2}
            | {"mem-reserved-bytes": 96, "mem-allocated-bytes": 64, "mem-max-allocated-bytes": 80}
            | {"iteration-time": 4, "lm loss validation ppl": 20, "lm loss validation": 5, "throughput": 7},
            {"loss": 3, "eval_loss": 5, "lr": 0.5, "grad_norm": 2, "vram_bytes": 64, "step_s": 4}
            | {"tokens_per_s": None, "loss-scale": 8},
        ),
        (
            {"learning-rate/learning-rate": 0.5, "lm-loss-training/lm loss": 3, "grad-norm/grad-norm": 2}
            | {"iteration-time/iteration-time": 4, "steps-vs-tokens/y=steps,x=tokens": 1}
            | {"lm-loss-validation/lm loss validation ppl": 20, "lm-loss-validation/lm loss validation": 5},
            {"loss": 3, "eval_loss": 5, "lr": 0.5, "grad_norm": 2, "step_s": 4}
            | {"steps-vs-tokens/y=steps,x=tokens": None},
        ),
    ],
    ids=["torchtitan", "megatron", "megatron-deepspeed"],
)
def test_a_frameworks_tags_have_their_meanings(tags, readings):
    log = read(event(1, *(simple(tag, value) for tag, value in tags.items())), NAME)
    assert {name: log.last(name) for name in readings} == readings


@pytest.mark.parametrize("cuts", [(), range(0, 400, 30)])
def test_deepspeeds_tags_count_samples_and_give_way_to_a_loss_by_step(cuts):
    engine = event(1, simple("Train/lr", 1))
    engine += event(512, simple("Train/Samples/train_loss", 3)) + event(512, simple("Train/Samples/lr", 0.5))
    log = read(engine, NAME, cuts)
    assert (log.facts["step_unit"], log.get(), log.get("lr")) == ("sample", {512: 3}, {512: 0.5})
    log = read(engine + event(1, simple("train/loss", 2)), NAME, cuts)
    assert (log.facts["step_unit"], log.series) == ("step", {(0, "loss"): {1: 2}, (0, "lr"): {1: 1}})


def test_steps_that_go_back_within_a_file_are_named():
    data = b"".join(event(step, simple("loss", 1)) for step in (1, 2, 3, 1))
    assert "go back" in read(data, NAME).notices.pop()


@pytest.mark.parametrize("cuts", [(), range(0, 2000, 17)])
@pytest.mark.parametrize("step", [0, 7])
def test_readings_at_a_step_that_stands_still_are_numbered_by_the_loss(step, cuts):
    data = b"".join(event(step, simple("lr", value)) for value in range(4))
    for value in (9, 8, 7, 6):
        data += event(step, simple("loss", value)) + event(step, simple("val_loss", value)) * (value % 2 == 0)
    log = read(data, NAME, cuts)
    assert (log.get(), log.get("eval_loss")) == ({1: 9, 2: 8, 3: 7, 4: 6}, {2: 8, 4: 6})
    assert (log.get("lr"), log.facts["step_unit"]) == ({0: 3}, "reading")
    assert ["numbered" in notice for notice in log.notices] == [True]


@pytest.mark.parametrize("cuts", [(), range(0, 2000, 17)])
@pytest.mark.parametrize(("repeats", "notices"), [(4, 0), (12, 1)])
def test_a_step_that_moves_after_all_is_kept(repeats, notices, cuts):
    log = read(b"".join(event(step, simple("loss", step)) * repeats for step in (1, 2)), NAME, cuts)
    assert (log.get(), log.facts["step_unit"], len(log.notices)) == ({1: 1, 2: 2}, "step", notices)


def test_without_a_loss_each_tag_is_numbered_and_beside_one_with_steps_it_is_named():
    rewards = b"".join(event(0, simple("reward", value)) for value in range(1, 13))
    assert read(rewards, NAME).get("reward") == {value: value for value in range(1, 13)}
    log = read(rewards + event(1, simple("loss", 2)) + event(2, simple("loss", 1)), NAME)
    assert log.get("reward") == {0: 12} and "many times at one step" in log.notices.pop()


def test_records_of_one_length_may_hold_their_values_in_different_places():
    layouts = [
        lambda step: event(step, simple("a", step), simple("loss", -step)),
        lambda step: event(step, simple("loss", -step), simple("b", step)),
        lambda step: event(step, tensor("c", step)),
    ]
    assert len({len(layout(1)) for layout in layouts[:2]}) == 1
    log = read(b"".join(layouts[step % 3](step) for step in range(1, 31)), NAME)
    assert log.get() == {step: -step for step in range(1, 31) if step % 3 < 2}
    for rest, name in enumerate("abc"):
        assert log.get(name) == {step: step for step in range(1, 31) if step % 3 == rest}


def test_a_record_inside_another_is_no_reading():
    inner = event(7, simple("loss", 99))
    data = event(1, simple("loss", 3)) + event(1, nested(1, b"file") + nested(4, inner))
    log = read(data + event(2, simple("loss", 2)), NAME)
    assert (log.get(), log.damaged) == ({1: 3, 2: 2}, 0)
