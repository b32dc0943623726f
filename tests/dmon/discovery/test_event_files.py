"""Event files as torch's own writer makes them, under the names that other processes would give them."""

import pytest

from dmon.discovery.find import discover
from parsers import names
from tests import logs

pytest.importorskip("tensorboard")
SummaryWriter = pytest.importorskip("torch.utils.tensorboard").SummaryWriter


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Logs one value at a step a second, as a process that opens its file at the time `at`."""

    def write(steps, value, at=0, pid=1, host="n1", folder="", tag="loss", **options):
        now = 1.7e9 + at
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda: now)
            patch.setattr("os.getpid", lambda: pid)
            patch.setattr("socket.gethostname", lambda: host)
            with SummaryWriter(tmp_path / folder, **options) as writer:
                add = writer.add_scalars if isinstance(value, dict) else writer.add_scalar
                for index, step in enumerate(steps, 1):
                    add(tag, value, step, walltime=now + index)

    return write


def points(curve):
    return dict(zip(curve.step.tolist(), curve.mean.tolist(), strict=True))


@pytest.mark.parametrize("pid", [1, 2])
def test_a_restart_replaces_the_steps_from_its_first(write, tmp_path, pid):
    write(range(1, 6), 4)
    write([3], 2, at=100, pid=pid)
    run = logs.snapshot(tmp_path)
    assert (points(run.loss), run.attempts, len(run.ranks), run.notices) == ({1: 4, 2: 4, 3: 2}, 2, 1, ())


@pytest.mark.parametrize("steps", [[], [40]])
def test_purge_step_voids_the_steps_from_there_before_any_is_logged_again(write, tmp_path, steps):
    write([10, 20, 30, 40, 50], 4)
    write(steps, 2, at=100, pid=2, purge_step=21)
    assert points(logs.snapshot(tmp_path).loss) == {10: 4, 20: 4} | dict.fromkeys(steps, 2)


@pytest.mark.parametrize("files", [3, 70])
def test_a_process_that_opens_further_files_has_not_restarted(write, tmp_path, files):
    for step in range(files):
        write([step], 3, at=2 * step)
    run = logs.snapshot(tmp_path)
    assert (len(run.loss), run.attempts, len(run.ranks)) == (files, 1, 1)


def test_writers_at_the_same_time_are_ranks_in_each_attempt(write, tmp_path):
    for at, first in ((0, 1), (500, 21)):
        for rank, host in enumerate(("n9", "n9", "n10")):
            write(range(first, first + 30), rank + first, at=at + 3 * (2 - rank), pid=at + rank, host=host)
    run = logs.snapshot(tmp_path)
    assert (run.attempts, run.step, run.loss.last, "read as ranks" in run.notices[0]) == (2, 50, 22, True)
    assert [rank.loss for rank in run.ranks] == [21, 22, 23]


def test_a_folder_for_each_rank_is_one_run_through_a_restart_from_scratch(write, tmp_path):
    for at, steps in ((0, 9), (500, 4)):
        for rank in (1, 0):
            write(range(steps), 2 * rank, at=at, pid=at + 9 - rank, folder=f"tb/rank_{rank}")
    run = logs.snapshot(tmp_path)
    assert (run.name, run.attempts, run.step, run.notices) == ("tb", 2, 3, ())
    assert [rank.loss for rank in run.ranks] == [0, 2]


def test_add_scalars_subfolders_are_series_of_one_run_with_one_loss(write, tmp_path):
    write(range(1, 9), {"kl": 1, "total": 5, "val": 7}, tag="fit/loss")
    write([4, 5], {"kl": 2, "total": 6, "val": 8}, tag="fit/loss", at=100, pid=2)
    run = logs.snapshot(tmp_path)
    assert len(discover(tmp_path).runs) == len(run.ranks) == 1
    assert (points(run.loss), run.eval_loss.last, run.step) == ({1: 5, 2: 5, 3: 5, 4: 6, 5: 6}, 8, 5)
    assert set(run.metric_names) == {names.LOSS, names.EVAL_LOSS, "fit/loss/kl"}


def test_writers_for_training_and_validation_are_one_run(write, tmp_path):
    write(range(5), 2, folder="a/train", tag="epoch_loss")
    write(range(5), 3, folder="a/validation", tag="epoch_loss")
    run = logs.snapshot(tmp_path)
    assert (run.name, run.loss.last, run.eval_loss.last, len(run.ranks)) == ("a", 2, 3, 1)


def test_a_second_writer_of_one_process_is_no_rank(write, tmp_path):
    write(range(5), 9, tag="aux_loss")
    write(range(5), 2)
    run = logs.snapshot(tmp_path)
    assert (run.loss.last, len(run.ranks), run.attempts, "aux_loss" in run.metric_names) == (2, 1, 1, True)


def test_other_subfolders_stay_runs_of_their_own(write, tmp_path):
    folders = ["a", "a/second_try", "lora/rank8", "lora/rank16", "b/train"]
    for folder in folders:
        write(range(3), 2, folder=folder)
    assert sorted(run.name for run in discover(tmp_path).runs) == sorted(folders)


@pytest.mark.parametrize("title", ["Training vs. Validation Loss", "train_val_loss", "Loss (train and test)"])
def test_under_a_title_that_names_both_phases_each_series_has_its_own(write, tmp_path, title):
    write(range(5), {"Validation": 7, "Training": 2}, tag=title)
    run = logs.snapshot(tmp_path)
    assert (run.loss.last, run.eval_loss.last, len(run.metric_names)) == (2, 7, 2)


def test_an_evaluating_process_does_not_overwrite_the_trainers_evaluation(write, tmp_path):
    write(range(5), {"train": 2, "val": 3})
    write(range(5), 9, tag="test/loss", pid=2)
    run = logs.snapshot(tmp_path)
    assert set(points(run.eval_loss).values()) == {3} and "test/loss" in run.metric_names


def test_a_tag_far_into_a_file_does_not_overwrite_another_files(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in range(500):
            writer.add_scalar("loss", 2, step)
        writer.add_scalars("loss", {"val": 3}, 499)
        writer.add_scalar("test_loss", 9, 499)
    run = logs.snapshot(tmp_path)
    assert points(run.eval_loss) == {499: 3} and "test_loss" in run.metric_names


@pytest.mark.parametrize("run_name", [None, "final"])
def test_the_results_of_add_hparams_belong_to_the_run_and_stay_out_of_its_curves(tmp_path, run_name):
    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalar("loss", 2, step)
        writer.add_hparams({"width": 8}, {"loss": 5, "val_loss": 6}, run_name=run_name)
    run = logs.snapshot(tmp_path)
    assert (points(run.loss), run.attempts, len(run.ranks)) == ({0: 2, 1: 2, 2: 2}, 1, 1)
    assert set(run.metric_names) == {names.LOSS, "loss/hparams", "val_loss/hparams"}


def test_trials_that_only_add_hparams_stay_runs_of_their_own(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for width in (8, 16):
            writer.add_hparams({"width": width}, {"loss": 1 / width}, run_name=f"w{width}")
    assert [logs.snapshot(tmp_path, run=name).loss.last for name in ("w8", "w16")] == [1 / 8, 1 / 16]


def test_series_without_a_step_are_numbered_unless_the_runs_loss_has_steps(write, tmp_path):
    write([None] * 12, {"train": 2, "val": 3}, folder="a")
    run = logs.snapshot(tmp_path / "a")
    assert (run.step_unit, len(run.loss), len(run.eval_loss)) == ("reading", 12, 12)
    write([None] * 12, 1, folder="b", tag="accuracy")
    write([1, 2], {"train": 2, "val": 3}, folder="b")
    run = logs.snapshot(tmp_path / "b")
    assert (run.step_unit, run.step) == ("step", 2) and "many times at one step" in run.notices[0]
