import json

import pytest

from tests import logs
from tests.commands import refused


@pytest.fixture
def headline(dmon, tmp_path):
    def change(rank, step):
        return {"metrics": {"reward": [1, 3, 2][step - 1] + rank, "kl": step / 10, "a:b": 1}}

    logs.write_run(tmp_path / "logs/rl", 2, 3, change=change)
    return lambda *more: json.loads(dmon("status", "--json", *more).out)["runs"][0]["headline"]


def test_the_flag_comes_before_the_file_and_the_file_before_the_reward(headline, tmp_path):
    assert headline() == {"name": "reward", "goal": "max", "last": 2.5, "best": 3.5, "best_step": 2}
    (tmp_path / "dmon.toml").write_text('metric = "kl:min"\n')
    assert headline() == {"name": "kl", "goal": "min", "last": 0.3, "best": 0.1, "best_step": 1}
    assert headline("--metric", "reward:min")["best"] == 1.5
    assert headline("--metric", "a:b")["name"] == headline("--metric", "a:b:MAX")["name"] == "a:b"


def test_nothing_is_best_where_nothing_says_which_way_is_better(headline, dmon):
    assert headline("--metric", "kl") == {
        "name": "kl",
        "goal": None,
        "last": 0.3,
        "best": None,
        "best_step": None,
    }
    assert "choose kl:max or kl:min" in dmon("status", "--metric", "kl").out


def test_a_metric_that_no_run_has_is_refused_unless_a_file_names_it(headline, dmon, tmp_path):
    assert refused(dmon("status", "--metric", "rewrd"), "No metric named rewrd", "The log has reward,")
    assert refused(dmon("status", "--metric", "reward:up"), "only max or min")
    assert refused(dmon("status", "--metric", ":max"), "--metric must be NAME")
    (tmp_path / "dmon.toml").write_text('metric = "bleu"\n')
    assert headline()["last"] is None and "No metric named bleu" in dmon("status").out
    (tmp_path / "dmon.toml").write_text("metric = 3\n")
    assert refused(dmon("status"), "dmon.toml: metric must be NAME")


def places(dmon, *more):
    runs = json.loads(dmon("compare", ".", "--json", *more).out)["runs"]
    return [run["place"] for run in runs]


def test_a_policys_rising_loss_is_no_divergence_and_a_goalless_choice_leaves_the_order(dmon, tmp_path):
    for run in (1, 2, 3):
        lines = (
            f"step {n} loss {n * run / 1e3} reward {n * run / 500} kl {run}.0 eval_loss {n / 1e3}\n"
            for n in range(1, 101)
        )
        (tmp_path / f"{run}.log").write_text("".join(lines))
    assert places(dmon) == places(dmon, "--metric", "kl") == [3, 2, 1]
    assert places(dmon, "--metric", "kl:min") == [1, 2, 3]


def test_without_an_evaluation_loss_another_evaluation_ranks_the_runs(dmon, tmp_path):
    for run in (1, 2, 3):
        lines = (f"step {n} loss {run + 1 / n:.3f} val_acc 0.{run}{n}\n" for n in range(1, 9))
        (tmp_path / f"{run}.log").write_text("".join(lines))
    assert places(dmon) == [3, 2, 1]


def test_one_of_the_compared_paths_with_the_metric_is_enough(dmon, tmp_path):
    (tmp_path / "a.log").write_text("step 1 loss 2.5\nstep 2 loss 2.4\n")
    (tmp_path / "b.log").write_text("step 1 loss 2.5 val_acc 0.5\nstep 2 loss 2.5 val_acc 0.6\n")
    runs = json.loads(dmon("compare", "a.log", "b.log", "--metric", "val_acc", "--json").out)["runs"]
    assert [run["place"] for run in runs] == [None, 1]
    assert refused(dmon("compare", "a.log", "b.log", "--metric", "bleu"), "No metric named bleu")


@pytest.mark.parametrize(("metric", "more"), [("val_acc", ()), ("reward", ("--metric", "kl"))])
def test_runs_of_unequal_length_are_compared_by_a_metric_that_is_not_the_headline(
    dmon, tmp_path, metric, more
):
    for last in (4, 9):
        lines = (f"step {n} loss 1.{n} kl 0.1 {metric} 0.{n}{last}\n" for n in range(1, last + 1))
        (tmp_path / f"{last}.log").write_text("".join(lines))
    shown = dmon("compare", ".", *more).out
    assert f"{metric} by 4" in shown and "0.4900" in shown
