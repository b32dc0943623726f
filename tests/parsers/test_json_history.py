import json

import pytest

from tests.parsers.reading import read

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
