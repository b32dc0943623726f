import json
import math
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsers.events import Damaged, Readings, Start, Unreadable
from parsers.harness_log.parser import HarnessParser, is_harness_log
from tests.parsers import reading

START = b'{"event":"start","time":1,"v":1,"rank":0,"world_size":1,"host":"h","pid":7}\n'


def step(number, **fields):
    return json.dumps({"event": "step", "time": 1 + number, "step": number, **fields}).encode() + b"\n"


def read(*chunks):
    parser = HarnessParser()
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish()
    readings = sorted(
        (row[0], name, str(value))
        for event in events
        if isinstance(event, Readings)
        for row in event.rows.tolist()
        for name, value in zip(event.names, row[3:], strict=True)
    )
    return readings, sum(event.count for event in events if isinstance(event, Damaged)), events


def test_a_nan_is_a_reading_and_null_is_none():
    readings, damaged, _ = read(START + step(1, loss="nan", lr=None, metrics={"a": "-inf", "b": None}))
    assert (readings, damaged) == ([(1, "a", "-inf"), (1, "loss", "nan")], 0)


def test_unknown_events_and_fields_are_skipped_and_are_no_damage():
    readings, damaged, _ = read(START + b'{"event":"later","time":2}\n\n' + step(1, loss=2, later=[1]))
    assert (readings, damaged) == ([(1, "loss", "2.0")], 0)


@pytest.mark.parametrize(
    "line",
    [
        b'{"event":"step","ti',
        b"[1, 2]",
        b"\xff\xfe",
        b"[" * 100_000,
        step(2, loss="high").strip(),
        b'{"event":"step","time":"nan","step":2}',
        b'{"event":"step","time":3,"step":1e300}',
        START.replace(b'"rank":0', b'"rank":1000000000000').strip(),
    ],
    ids=lambda line: repr(line[:30]),
)
def test_a_damaged_line_is_counted_and_its_neighbours_are_kept(line):
    readings, damaged, events = read(START + step(1, loss=1) + line + b"\n" + step(3, loss=3))
    assert (readings, damaged) == ([(1, "loss", "1.0"), (3, "loss", "3.0")], 1)
    assert sum(isinstance(event, Start) for event in events) == 1


def test_a_torn_last_line_waits_and_a_whole_one_counts():
    assert read(START + step(1, loss=1)[:-9])[:2] == ([], 0)
    assert read(START + step(1, loss=1)[:-1])[:2] == ([(1, "loss", "1.0")], 0)


def test_a_file_as_an_editor_or_nfs_leaves_it_reads_the_same():
    clean = START + step(1, loss=1) + step(2, loss=2)
    saved = b"\xef\xbb\xbf" + (START + step(1, loss=1) + b"\0" * 40 + step(2, loss=2)).replace(b"\n", b"\r\n")
    assert is_harness_log(saved)
    assert read(saved)[:2] == read(clean)[:2]


def test_a_newer_format_is_refused_even_if_its_fields_have_changed():
    with pytest.raises(Unreadable, match="format 2"):
        read(b'{"event":"start","v":2,"time":1}\n')


def test_another_programs_step_events_are_not_a_harness_log():
    assert not is_harness_log(step(1, loss=2))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(0, 700), max_size=8))
def test_any_split_into_chunks_reads_the_same(cuts):
    data = START + b"".join(
        step(n, loss=math.sin(n), metrics={"é": n}) + b"junk\n" * (n == 3) for n in range(1, 7)
    )
    edges = [0, *sorted(cuts), len(data)]
    assert read(*(data[a:b] for a, b in pairwise(edges)))[:2] == read(data)[:2]


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_other_line_ends_read_as_newlines_do_however_they_are_cut(end):
    start = '{"event": "start", "time": 1, "v": 1, "rank": 0, "world_size": 1, "host": "n", "pid": 1}\n'
    text = start + "".join(f'{{"event": "step", "time": 2, "step": {n}, "loss": 2}}\n' for n in (1, 2, 3))
    saved = text.replace("\n", end)
    assert list(reading.read(saved).get()) == [1, 2, 3]
    assert reading.read(saved, cuts=range(len(saved))).comparable() == reading.read(text).comparable()
