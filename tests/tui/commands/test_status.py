import gzip

from tests import logs
from tests.commands import refused
from tests.tui.reports import runs_of


def test_a_sweep_gets_a_line_for_each_run(dmon, sweep):
    lines = {line.split()[0]: line for line in dmon("status").out.splitlines() if line}
    assert lines["fast"].split()[1:3] == ["finished", "30"] and lines["fast"].endswith("lr=0.2")
    assert "failed" in lines["broken"] and "exception (rank 1)" in lines["broken"]
    assert "--seed" not in lines["slow"]


def test_run_job_and_at_pick_what_is_shown(dmon, sweep):
    assert [run["name"] for run in runs_of(dmon("status", "--json", "--run", "fast"))] == ["fast"]
    assert [run["name"] for run in runs_of(dmon("status", "logs", "--json", "--job", 100))] == ["slow"]
    assert [run["name"] for run in runs_of(dmon("status", "--json", "--job", 102))] == ["broken"]
    assert refused(dmon("status", "--run", "other"), "no run named other")
    (then,) = runs_of(dmon("status", "logs/broken", "--json", "--at", 7))
    assert (then["state"], then["step"], then["loss"]["points"], then["diagnosis"]) == ("running", 7, 7, None)
    assert "step 7" in dmon("replay", "logs/broken", "--at", 7).out


def test_an_arrays_task_is_found_by_the_name_that_squeue_gives_it(dmon, tmp_path):
    for task in (1, 2):
        logs.write_run(tmp_path / f"logs/train-12_{task}", job_id=str(12 + task))
    assert [run["name"] for run in runs_of(dmon("status", "logs", "--json", "--job", "12_2"))] == [
        "train-12_2"
    ]


def test_status_says_which_of_the_named_files_it_left_out(dmon, tmp_path):
    (tmp_path / "a.out").write_text("step 1 loss 2.5\n")
    (tmp_path / "b.out").write_text("hello\n")
    done = dmon("status", "a.out", "b.out")
    assert done.code == 0 and "b.out has no training lines" in done.err


def test_a_rate_that_every_rank_prints_is_the_lowest_ranks_and_never_summed(dmon, tmp_path):
    log = tmp_path / "slurm-7.out"
    log.write_text("1: step 1/9 | loss 4.0 | tokens/s 900\n0: step 1/9 | loss 2.0 | tokens/s 1000\n")
    (run,) = runs_of(dmon("status", log, "--json"))
    assert (run["tokens_per_s"], run["loss"]["last"], run["total_steps"]) == (1000, 3.0, 9)


def test_a_glob_of_rank_files_is_one_run_with_each_files_rank(dmon, tmp_path):
    (tmp_path / "rank0.log").write_text("step 1 loss 2.0\n")
    (tmp_path / "rank1.log.gz").write_bytes(gzip.compress(b"step 1 loss 4.0\n"))
    (run,) = runs_of(dmon("status", *tmp_path.iterdir(), "--json"))
    assert [(rank["rank"], rank["loss"]["last"]) for rank in run["ranks"]] == [(0, 2.0), (1, 4.0)]


def test_a_format_learned_from_an_unfinished_last_line_is_applied_to_the_whole_file(dmon, tmp_path):
    log = tmp_path / "train.log"
    log.write_text("step 0: train loss 6.5, val loss 6.25\niter 0: loss 6.0")
    (run,) = runs_of(dmon("status", log, "--json"))
    assert (run["loss"]["points"], run["loss"]["last"], run["eval_loss"]["last"]) == (1, 6.0, 6.25)
