"""`dmon.read` and `dmon export --wide`, which give the same table."""

import io
import json
import math
import subprocess
import sys

import pandas
import pytest

from dmon import read
from tests import logs


@pytest.fixture
def runs(tmp_path):
    def first(rank, step):
        return {"loss": 10 * step + rank, "metrics": {"time": 7, "=x": 1} if step == 2 else None}

    logs.write_run(tmp_path / "logs/a", 2, 4, change=first, end=None)
    logs.append(tmp_path / "logs/a/rank0.jsonl", logs.record("info", logs.T0 + 4, config={"lr": 0.1}))
    second = {"first": 4, "began": logs.T0 + 10, "step_s": 2.0}
    logs.write_run(
        tmp_path / "logs/a", 2, 5, change=lambda _, step: {"loss": [1, math.nan][step - 4]}, **second
    )
    (tmp_path / "logs/b.log").write_text("".join(f"step {n} loss 2.{n} acc 0.{n}\n" for n in (1, 2, 3)))
    return tmp_path / "logs"


def test_a_row_is_a_step_over_all_ranks_and_the_attempt_that_counts(runs):
    (run,) = read(str(runs / "a"))
    table = run.to_pandas()
    assert (run.name, run.state) == ("a", "finished") and list(table)[:4] == [
        "run",
        "step",
        "time",
        "tokens_per_s",
    ]
    assert table.step.tolist() == [1, 2, 3, 4, 5]
    assert table.loss.tolist() == pytest.approx([10.5, 20.5, 30.5, 1, math.nan], nan_ok=True)
    assert table.tokens_per_s.tolist() == [8192, 8192, 8192, 4096, 4096]
    assert (table.time - logs.T0).tolist() == [1, 2, 3, 12, 14]
    assert table["metrics/time"].dropna().to_dict() == {1: 7}


def test_export_gives_the_same_table_for_all_runs_under_one_header(runs, dmon):
    exported = pandas.read_csv(io.StringIO(dmon("export", "--wide").out)).rename(columns={"'=x": "=x"})
    tables = pandas.concat([run.to_pandas() for run in read(runs)], ignore_index=True)
    pandas.testing.assert_frame_equal(exported, tables, check_dtype=False)
    rows = [json.loads(line) for line in dmon("export", "--wide", "--format", "jsonl").out.splitlines()]
    assert [(row["loss"], row["acc"]) for row in rows if row["step"] == 5] == [("nan", None)]


def test_one_devices_rate_is_not_given_as_the_jobs(tmp_path):
    (tmp_path / "a.log").write_text("".join(f"step {n} loss 2.{n} tokens/s/gpu 100\n" for n in (1, 2, 3)))
    table = read(tmp_path)[0].to_pandas()
    assert table.tokens_per_s.isna().all() and (table.tokens_per_s_per_device == 100).all()


def test_a_path_without_a_run_raises_a_built_in_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        read(tmp_path / "none")
    with pytest.raises(ValueError, match="holds no files"):
        read(tmp_path)


def test_only_the_table_needs_pandas(runs):
    code = "import sys; sys.modules['pandas'] = None; import dmon; run = dmon.read('a')[0]; print(run.config)"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; run.to_pandas()"], cwd=runs, capture_output=True, text=True
    )
    assert done.stdout == "{'lr': 0.1}\n" and "pip install pandas" in done.stderr
