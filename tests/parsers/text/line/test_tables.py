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
