import math
import random
import re

import pytest

from tests.commands import steps_text
from tests.sweeps import write_sweep
from tests.tui.reports import runs_of


def test_compare_keeps_the_order_given(dmon, sweep):
    runs = runs_of(dmon("compare", "logs/slow", "logs/fast", "--json"))
    assert [run["name"] for run in runs] == ["slow", "fast"]
    assert [run["speedup"] for run in runs] == pytest.approx([1, 1.6])
    assert [run["scaling_efficiency"] for run in runs] == pytest.approx([1, 0.8])
    assert [run["common_step"] for run in runs] == [20, 20]
    assert (
        runs[1]["common_loss"]
        == runs_of(dmon("status", "logs/fast", "--json", "--at", 20))[0]["loss"]["last"]
    )
    out = dmon("compare", "logs/fast", "logs/slow").out
    assert "loss at 20" in out and "125%" in out and "relative to lr=0.2." in out


def test_compare_says_what_it_cannot_compare(dmon, tmp_path):
    (tmp_path / "a.log").write_text(steps_text(1, 5))
    (tmp_path / "b.log").write_text(steps_text(11, 15))
    out = dmon("compare", "a.log", "b.log").out
    assert "speed-up" not in out.lower() and "no step with a loss in common" in out
    (tmp_path / "c.log").write_text(steps_text(1, 5).replace("\n", " | 100 tok/s\n"))
    assert "a.log does not log tokens per second" in dmon("compare", "a.log", "c.log").out


def ranked(dmon, *arguments):
    """Each run's label, place and remark, the best first."""
    runs = sorted(runs_of(dmon("compare", *arguments, "--json")), key=lambda run: run["place"] or 99)
    return [(run["sweep_label"], run["place"], run["remark"]) for run in runs]


def test_the_best_evaluation_wins_and_no_fault_has_a_place(dmon, tmp_path):
    write_sweep(tmp_path / "sweep")
    assert ranked(dmon, "sweep") == [
        ("lr=1e-4 bs=16", 1, None),
        ("lr=1e-4 bs=32", 2, None),
        ("lr=3e-4 bs=16", 3, "overfit"),
        ("lr=3e-4 bs=32", 4, None),
        ("lr=1e-3 bs=16", None, "failed"),
        ("lr=1e-3 bs=32", None, "diverged"),
        ("lr=3e-3 bs=16", None, "diverged"),
        ("lr=3e-3 bs=32", None, "no eval"),
    ]
    assert ranked(dmon, "sweep", "--metric", "loss")[0] == ("lr=3e-4 bs=16", 1, "overfit")


def test_the_text_fits_80_columns_and_shows_the_overfit_the_lengths_and_the_names(
    dmon, tmp_path, monkeypatch
):
    write_sweep(tmp_path / "sweep")
    monkeypatch.setenv("COLUMNS", "80")
    out = dmon("compare", "sweep").out
    assert max(map(len, out.splitlines())) <= 80 and "output_dir" not in out
    assert re.search(r"3  lr=3e-4 bs=16  overfit +100 +2.200 +40 +2.800 +0.5000 +3e-4 +16\n", out)
    assert re.search(r"4  lr=3e-4 bs=32 .* \*40 ", out) and "best eval loss by 40" in out
    name = re.search(r"lr=1e-4 bs=32 +(\S+\.out)", out)[1]
    assert runs_of(dmon("status", "sweep", "--run", name, "--json"))[0]["config"]["batch_size"] == 32
    rows = dmon("status", "sweep").out.splitlines()[1:9]
    assert len({row[:13] for row in rows}) == 8 and all(row.endswith(".out") for row in rows)


def test_a_reward_counts_by_how_it_ends_and_an_evaluation_by_its_best(dmon, tmp_path):
    for name, values in {"fell": (0.1, 0.9, 0.2), "rose": (0.1, 0.3, 0.5)}.items():
        lines = (f"step {n} loss 0.{n} reward {x} val_acc {x} entropy {x}\n" for n, x in enumerate(values, 1))
        (tmp_path / f"{name}.log").write_text("".join(lines))
    assert ranked(dmon, ".")[0][0] == "rose.log"
    assert ranked(dmon, ".", "--metric", "val_acc")[0][0] == "fell.log"
    assert ranked(dmon, ".", "--metric", "entropy:min")[0][0] == "fell.log"
    assert "choose entropy:max or entropy:min" in dmon("compare", ".", "--metric", "entropy").out
    (tmp_path / "none.log").write_text(steps_text(1, 3))
    assert ranked(dmon, ".", "--metric", "reward")[-1] == ("none.log", None, "no reward")


@pytest.mark.parametrize("readings", [3, 12, 40, 400])
def test_a_noisy_healthy_run_is_neither_diverged_nor_overfit(dmon, tmp_path, readings):
    for seed in range(8):
        noise, lines = random.Random(seed), []
        for step in range(1, readings + 1):
            level = 0.05 + 2 * math.exp(-8 * step / readings)
            lines.append(f"step {step} loss {level * noise.lognormvariate(0, 0.4):.4f}\n")
            lines.append(f"step {step} val loss {(level + 0.2) * noise.gauss(1, 0.005):.4f}\n")
        (tmp_path / f"seed{seed}.log").write_text("".join(lines))
    assert {remark for _, _, remark in ranked(dmon, ".")} == {None}


@pytest.mark.filterwarnings("error")
def test_infinite_evaluations_give_no_place_and_no_warning(dmon, tmp_path):
    for name, value in (("a", "inf"), ("b", "2.5")):
        lines = (f"step {n} loss 2.{9 - n}\nstep {n} val loss {value}\n" for n in range(1, 6))
        (tmp_path / f"{name}.log").write_text("".join(lines))
    assert [place for _, place, _ in ranked(dmon, ".")] == [1, None]
