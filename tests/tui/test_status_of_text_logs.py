"""Text logs through the whole path: found, read, folded and reported."""

import gzip
import json

from tui.cli import main


def status(capsys, *paths):
    assert main(["status", *map(str, paths), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["runs"]


def test_a_rate_that_every_rank_prints_is_the_lowest_ranks_and_never_summed(tmp_path, capsys):
    log = tmp_path / "slurm-7.out"
    log.write_text("1: step 1/9 | loss 4.0 | tokens/s 900\n0: step 1/9 | loss 2.0 | tokens/s 1000\n")
    (run,) = status(capsys, log)
    assert (run["tokens_per_s"], run["loss"]["last"], run["total_steps"]) == (1000, 3.0, 9)


def test_a_glob_of_rank_files_is_one_run_with_each_files_rank(tmp_path, capsys):
    (tmp_path / "rank0.log").write_text("step 1 loss 2.0\n")
    (tmp_path / "rank1.log.gz").write_bytes(gzip.compress(b"step 1 loss 4.0\n"))
    (run,) = status(capsys, *tmp_path.iterdir())
    assert [(rank["rank"], rank["loss"]["last"]) for rank in run["ranks"]] == [(0, 2.0), (1, 4.0)]


def test_a_lesson_from_the_last_unfinished_line_is_applied_to_the_whole_file(tmp_path, capsys):
    log = tmp_path / "train.log"
    log.write_text("step 0: train loss 6.5, val loss 6.25\niter 0: loss 6.0")
    (run,) = status(capsys, log)
    assert (run["loss"]["points"], run["loss"]["last"], run["eval_loss"]["last"]) == (1, 6.0, 6.25)
