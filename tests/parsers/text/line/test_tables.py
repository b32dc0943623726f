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


@pytest.mark.parametrize(
    "row",
    [
        "1.400;1.234,5",
        "1 400;1 234,5",
        "1\u202f400;1\xa0234,5",
        "1'400;1'234.5",
        "1,400;1,234.5",
        '"1,400","1,234.5"',
        '"1.400","1.234,5"',
        "1.400\t1.234,5",
    ],
)
def test_grouped_digits_are_read_as_plain_ones(row):
    mark = ";" if ";" in row else "\t" if "\t" in row else ","
    log = read(f"step{mark}loss\n900{mark}2\n{row}\n", "metrics.csv")
    assert (log.get(), log.damaged) == ({900: 2, 1400: 1234.5}, 0)


def test_a_step_shows_which_sign_groups_the_digits():
    assert read("step;loss\n1.400;2,500\n", "metrics.csv").get() == {1400: 2.5}
    assert read("step;loss\n1,400;2.500\n", "metrics.csv").get() == {1400: 2.5}


def test_a_row_that_unquoted_commas_have_split_is_counted_as_damaged():
    log = read("step,loss\n900,2.5\n1,400,1.5\n", "metrics.csv")
    assert (log.get(), log.damaged) == ({900: 2.5}, 1)


def test_lightnings_epoch_means_are_not_the_curve():
    text = "step,train_loss_epoch,train_loss_step\n0,,3.0\n1,,2.0\n1,2.5,\n2,,1.0\n"
    assert read(text, "metrics.csv").get() == {0: 3, 1: 2, 2: 1}


def test_a_table_row_that_ends_in_a_bar_takes_its_count():
    header = "  Epoch   GPU_mem   box_loss   cls_loss\n"
    row = "    {}/5      2.5G       {}        1.5: 100%|███| 8/8 [00:02<00:00,  3.1it/s]\n"
    log = read(header + row.format(1, 1.2) + "    all   128   0.6   0.5\n" + header + row.format(2, 1.1))
    assert (log.get(), log.last("vram_bytes"), log.facts["total_steps"]) == ({8: 1.2, 16: 1.1}, 2.5e9, 40)
