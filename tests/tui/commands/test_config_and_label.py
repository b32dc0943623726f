"""A script's metrics, config and name, as each command shows them."""

import json

from tests.commands import dmon  # noqa: F401
from tests.logs import T0, append, record, start

# ruff: noqa: F811


def write(folder, *told, beats=0, rank=0, **metrics):
    """Three steps, after `info` records with these fields and a start of this many heartbeats."""
    waiting = [record("beat", T0, step=0, stack="x" * 1000)] * beats
    steps = [record("step", T0 + step, step=step, loss=1 / step) for step in (1, 2, 3)]
    logged = [record("metrics", T0 + 3, step=3, metrics=metrics), record("end", T0 + 3, status="finished")]
    infos = [record("info", T0, **fields) for fields in told]
    append(folder / f"rank{rank}.jsonl", start(rank, rank + 1), *waiting, *infos, *steps, *logged)
    return folder


def runs(done):
    return json.loads(done.out)["runs"]


def test_status_gives_the_metrics_and_the_merged_config(dmon, tmp_path):
    told = {"config": {"lr": 0.1, "resume": None}}, {"config": {"lr": 0.2, "note": "a\x1b[2Jb"}}
    write(tmp_path / "run", *told, acc=0.5, test_loss=9, **{"val/loss": 2})
    (run,) = runs(dmon("status", "run", "--json"))
    assert run["config"] == {"lr": 0.2, "resume": None, "note": "a\x1b[2Jb"} and run["label"] is None
    assert run["metrics"]["acc"] == {"points": 1, "first": 0.5, "last": 0.5, "min": 0.5, "max": 0.5}
    assert run["eval_loss"] == run["metrics"]["val/loss"] and run["loss"] == run["metrics"]["loss"]
    assert "acc" not in runs(dmon("status", "run", "--json", "--at", 2))[0]["metrics"]
    text = dmon("status", "run").out
    assert "lr=0.2  resume=null" in text and "\x1b" not in text
    assert [line.split()[0] for line in text.splitlines() if "0.5" in line[:20]] == ["acc"]


def test_a_log_without_a_config_has_none(dmon, tmp_path):
    assert runs(dmon("status", write(tmp_path / "run"), "--json"))[0]["config"] is None


def test_a_label_names_the_run_even_after_a_long_start_or_on_the_last_rank(dmon, tmp_path):
    write(tmp_path / "logs/train-1", {"label": "first"}, {"label": "wide"}, beats=300)
    write(write(tmp_path / "logs/train-2"), {"label": "deep"}, rank=1)
    write(tmp_path / "logs/train-3", {"config": {"label": "a setting"}})
    assert {run["name"] for run in runs(dmon("status", "--json"))} == {"wide", "deep", "train-3"}
    for wanted in (["--run", "wide"], ["--run", "train-1"], ["logs/train-1/rank0.jsonl"]):
        assert [run["name"] for run in runs(dmon("status", "--json", *wanted))] == ["wide"]
    assert dmon("export", "--run", "deep").out.splitlines()[1].startswith("deep,")


def test_runs_with_one_label_are_told_apart(dmon, tmp_path):
    for name in ("train-1", "train-2"):
        write(tmp_path / "logs" / name, {"label": "wide"})
    found = runs(dmon("status", "--json", "--run", "wide"))
    assert {run["name"] for run in found} == {"wide (train-1)", "wide (train-2)"}
    assert [run["label"] for run in runs(dmon("status", "--json", "--run", "wide (train-2)"))] == ["wide"]


def test_compare_shows_shared_metrics_and_the_settings_that_differ(dmon, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    for name, rate in (("a", 0.1), ("b", 0.2)):
        write(tmp_path / "logs" / name, {"config": {"lr": rate, "seed": 1}}, acc=rate * 2, **{name: 1})
    title, *rows = (line.split() for line in dmon("compare").out.split("\n\n")[0].splitlines())
    assert title[-6:] == ["lr", "ranks", "acc", "name", "for", "--run"]
    assert [row[-4:] for row in rows] == [["0.1", "1", "0.2000", "a"], ["0.2", "1", "0.4000", "b"]]


def test_printed_steps_still_count_where_the_log_has_only_readings_from_before_a_step(dmon, tmp_path):
    logged = record("metrics", T0, step=0, metrics={"acc": 1}), record("end", T0 + 9, status="finished")
    append(tmp_path / "run/rank0.jsonl", start(0, 1), *logged)
    (tmp_path / "run/rank0.out").write_text("".join(f"step {n} loss {5 - n / 9:.3f}\n" for n in range(1, 9)))
    assert runs(dmon("status", "run", "--json"))[0]["loss"]["points"] == 8


def test_an_evaluation_loss_that_is_logged_and_printed_counts_once(dmon, tmp_path):
    printed = "".join(f"step {n} loss 0.{9 - n} val loss 2.0\n" for n in (1, 2, 3))
    (write(tmp_path / "run", val_loss=2.04) / "rank0.out").write_text(printed)
    (run,) = runs(dmon("status", "run", "--json"))
    assert run["eval_loss"]["last"] == 2.04 and "eval_loss" not in run["metrics"]
