import json

import pytest

from tests.parsers.reading import read

CSV = "epoch,step,train_loss,val_loss\n0,4,2.5,\n0,9,1.25,\n0,9,,3.5\n1,14,0.125,\n"
TABLES = {
    "plain": CSV,
    "spreadsheet": "\ufeff" + CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "tabs": CSV.replace(",", "\t"),
    "titled": "My run,,,\n,,,\n" + CSV + ",,,\n",
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "capitals": CSV.replace("train_loss", "Training Loss")
    .replace("val_loss", "Validation Loss")
    .replace("step", "Step"),
    "boxed": "".join("| " + line.replace(",", " | ") + " |\n|---|\n" for line in CSV.splitlines()),
    "spaced": "step   loss   val_loss\n   4   2.5    -\n   9   1.25   3.5\n  14   0.125  -\n",
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_reads_the_same_however_it_was_saved(table):
    log = read(table, "metrics.csv")
    assert (log.get(), log.get("eval_loss")) == ({4: 2.5, 9: 1.25, 14: 0.125}, {9: 3.5})


def test_a_damaged_row_of_a_csv_is_counted():
    log = read(CSV + "1,19\n1,24,0.1,\n", "metrics.csv")
    assert (log.damaged, log.last("loss")) == (1, 0.1)


def test_a_row_whose_points_group_thousands_is_counted_and_not_guessed():
    log = read("step;loss\n900;2,5\n1.400;1,5\n1 900;1,25\n", "metrics.csv")
    assert (log.get(), log.damaged) == ({900: 2.5}, 2)


def test_lightnings_epoch_means_are_not_the_curve():
    text = "step,train_loss_epoch,train_loss_step\n0,,3.0\n1,,2.0\n1,2.5,\n2,,1.0\n"
    assert read(text, "metrics.csv").get() == {0: 3, 1: 2, 2: 1}


def test_a_table_row_that_ends_in_a_bar_takes_its_count():
    header = "  Epoch   GPU_mem   box_loss   cls_loss\n"
    row = "    {}/5      2.5G       {}        1.5: 100%|███| 8/8 [00:02<00:00,  3.1it/s]\n"
    log = read(header + row.format(1, 1.2) + "    all   128   0.6   0.5\n" + header + row.format(2, 1.1))
    assert (log.get(), log.last("vram_bytes"), log.facts["total_steps"]) == ({8: 1.2, 16: 1.1}, 2.5e9, 40)


def test_json_lines_skip_and_count_a_torn_record():
    text = (
        '{"step": 1, "loss": 2.0, "time": 1700000000.5}\n{"step": 2, "loss": 1.\n{"step": 3, "loss": 1.0}\n'
    )
    log = read(text, "log.jsonl")
    assert (log.get(), log.damaged, log.times[0, "loss"][1]) == ({1: 2, 3: 1}, 1, 1700000000.5)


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


def test_a_log_that_only_opens_with_json_is_read_as_text():
    log = read('{"model": "tiny"}\n' + "{'loss': 2.0, 'epoch': 0.5}\n")
    assert (log.get(), log.damaged) == ({1: 2.0}, 0)
