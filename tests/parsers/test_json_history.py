import codecs
import json
import math
import tracemalloc

import pytest

from parsers.events import Readings
from parsers.json_history import RECORDS_AT_ONCE, JsonHistoryParser
from tests.parsers.reading import events_of, read

HISTORY = [
    {"epoch": 0.5, "loss": 2.0, "step": 5},
    {"eval_loss": 2.25, "step": 5},
    {"epoch": 1.0, "loss": 1.0, "step": 10},
]


@pytest.mark.parametrize("indent", [None, 2])
def test_reads_a_trainers_state_without_its_closing_average(indent):
    summary = {"step": 10, "train_loss": 1.5, "train_runtime": 3.0}
    log = read(
        json.dumps({"log_history": [*HISTORY, summary], "max_steps": 20}, indent=indent), "trainer_state.json"
    )
    assert (log.get(), log.get("eval_loss"), log.facts["total_steps"]) == ({5: 2, 10: 1}, {5: 2.25}, 20)


def test_reads_a_history_of_lists():
    assert read(json.dumps({"loss": [2.0, 1.0], "val_loss": [3.0, 2.5]}), "history.json").get() == {
        1: 2,
        2: 1,
    }


def test_half_a_document_says_so():
    log = read(json.dumps({"log_history": HISTORY}, indent=2)[:-30], "trainer_state.json")
    assert not log.series and "not a whole JSON document" in log.notices.pop()


DOCUMENTS = [
    {"best_metric": 1.5e-3, "é": ["]", {"a": 1}], "log_history": HISTORY, "max_steps": 20, "z": {"a": [{}]}},
    {"notes": [{"text": 'a "}, {" b'}], "history": [*HISTORY, None, {"loss": math.inf, "step": 15}]},
    HISTORY,
]


@pytest.mark.parametrize("document", DOCUMENTS)
@pytest.mark.parametrize("indent", [None, 1])
def test_a_document_cut_at_any_byte_reads_as_the_whole(document, indent):
    data = codecs.BOM_UTF8 + json.dumps(document, indent=indent, ensure_ascii=False).encode()
    whole = events_of(JsonHistoryParser(), [data])
    assert any(isinstance(event, Readings) and "loss" in event.names for event in whole)
    pieces = [[data[:cut], data[cut:]] for cut in range(len(data))] + [[bytes([byte]) for byte in data]]
    assert all(repr(events_of(JsonHistoryParser(), chunks)) == repr(whole) for chunks in pieces)


@pytest.mark.parametrize("ending", ["]", "}", "]]", '] "a": 1}', "], 1: 2}", ', {"loss": }]}'])
def test_a_broken_document_gives_no_readings(ending):
    log = read(json.dumps({"log_history": HISTORY})[:-2] + ending, "trainer_state.json")
    assert not log.series and "not a whole JSON document" in log.notices.pop()


def test_a_loss_that_is_named_late_in_a_long_history_replaces_the_first_guess():
    steps = range(1, 2 * RECORDS_AT_ONCE)
    history = [{"step": step, "aux_loss": 9.0} for step in steps]
    history += [{"step": steps[-1] + step, "aux_loss": 9.0, "loss": 1.0} for step in steps]
    data = json.dumps({"log_history": history})
    cut = read(data, "trainer_state.json", range(0, len(data), 20_000))
    assert set(cut.get().values()) == {1.0} and cut.series == read(data, "trainer_state.json").series


def test_a_long_history_is_never_held_whole():
    history = [{"epoch": 1.0, "learning_rate": 1e-4, "loss": 2.0, "step": step} for step in range(1, 30_001)]
    data = json.dumps({"log_history": history}, indent=2).encode()
    chunks = [data[start : start + 50_000] for start in range(0, len(data), 50_000)]
    events_of(JsonHistoryParser(), [json.dumps({"log_history": history[:9]}).encode()])
    tracemalloc.start()
    try:
        events = events_of(JsonHistoryParser(), chunks)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(len(event.rows) for event in events if isinstance(event, Readings)) == len(history)
    assert peak < 2 * len(data)
