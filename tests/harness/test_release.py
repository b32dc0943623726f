"""What release 0.1.0 wrote still opens, and what `python -m harness` offered is still there.

The files under release/ were written by that release. Only the paths in their stacks were changed.
"""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.commands import dmon  # noqa: F401
from tests.harness.jobs import read_records, run, write_script
from tests.harness.release.seeded_jobs import JOBS

RELEASE = Path(__file__).with_name("release")
# Processors differ in the last bits of a float.
CLOSE = {"rel": 1e-4, "abs": 1e-5}


def dropout_mask():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.nn.functional.dropout(torch.ones(12)).nonzero().flatten().tolist()


same_dropout = pytest.mark.skipif(
    dropout_mask() != [2, 6, 7, 9, 10, 11],
    reason="this torch draws other dropout masks than the stored runs'",
)


def fields_by_event(paths):
    return {(record["event"], name) for path in paths for record in read_records(path) for name in record}


def test_the_stored_run_opens_with_every_reading(dmon):  # noqa: F811
    (found,) = json.loads(dmon("status", "--json", RELEASE / "run").out)["runs"]
    assert (found["state"], found["step"], found["world_size"], found["bad_lines"]) == ("failed", 11, 2, 0)
    assert (found["diagnosis"]["cause"], found["diagnosis"]["rank"]) == ("exception", 1)

    rows = csv.DictReader(io.StringIO(dmon("export", RELEASE / "run").out))
    exported = {(int(row["rank"]), int(row["step"]), row["metric"]): float(row["value"]) for row in rows}
    written = {
        (rank, record["step"], name): value
        for rank in (0, 1)
        for record in read_records(RELEASE / f"run/rank{rank}.jsonl")
        if record["event"] in ("step", "metrics")
        for name, value in record.get("metrics", record).items()
        if name not in ("event", "time", "step")
    }
    assert exported == written


def resume(train, tmp_path, epochs):
    shutil.copytree(RELEASE / "run/checkpoints", tmp_path / "logs/run/checkpoints")
    job = train((RELEASE / "interrupted.py").read_text(), epochs, flags=["--seed", 1], folder=tmp_path)
    return job, [json.loads(job.out(rank).rpartition("result")[2]) for rank in (0, 1)]


@same_dropout
def test_the_stored_checkpoint_resumes_to_the_weights_of_an_uninterrupted_run(train, tmp_path):
    """Equal weights need the optimizer, the scheduler and the random state too."""
    job, results = resume(train, tmp_path, epochs=2)
    assert job.column("step", 0) == job.column("step", 1) == list(range(11, 17))
    for own, expected in zip(results, json.loads((RELEASE / "uninterrupted.json").read_text()), strict=True):
        assert own["rows"] == expected["rows"]
        assert own["weights"] == pytest.approx(expected["weights"], **CLOSE)


def test_the_epochs_after_the_stored_checkpoint_are_whole_and_shuffled_anew(train, tmp_path):
    _, (first, second) = resume(train, tmp_path, epochs=4)
    rows = [row for own, other in zip(first["rows"], second["rows"], strict=True) for row in own + other]
    epochs = [tuple(rows[start : start + 32]) for start in range(0, len(rows), 32)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(32))] * 4
    assert len(set(epochs)) == 4


@same_dropout
@pytest.mark.parametrize("name", JOBS)
def test_a_seeded_job_keeps_its_loss_curve(train, name):
    source, ranks, flags = JOBS[name]
    job = train(source, ranks=ranks, flags=flags)
    pinned = json.loads((RELEASE / "curves.json").read_text())[name]
    steps = zip(*(job.column("loss", rank) for rank in range(ranks)), strict=True)
    assert [sum(losses) / ranks for losses in steps] == pytest.approx(pinned, **CLOSE)


def test_every_released_option_is_taken_and_every_released_field_is_written(tmp_path):
    options = (
        "--nproc 2 --nnodes 1 --node-rank 0 --master-addr localhost --master-port 29500 --join-timeout 300"
    )
    options += " --log-dir logs --name run --total-steps 32 --log-every 1 --split-batch --ranks-per-batch 1"
    options += " --seed 1 --max-restarts 0 --hang-timeout 300 --grace 30 --local_rank 0"
    source = (RELEASE / "interrupted.py").read_text().replace("sys.argv[1]", "sys.argv[2]")
    job = run(tmp_path, *options.split(), write_script(tmp_path, source), 2, "fail", check=False)

    assert job.code == 1
    assert job.records(0, "start")[0]["argv"][1] == "--local_rank=0"
    missing = fields_by_event((RELEASE / "run").glob("*.jsonl")) - fields_by_event(
        job.run_dir.glob("*.jsonl")
    )
    # These depend on how long the job takes, and on which of two ways tells rank 0 that rank 1 has gone.
    assert {(event, name) for event, name in missing if event != "beat"} <= {("end", "signal")}


@pytest.mark.parametrize(
    ("source", "code"),
    [("pass", 0), ("raise SystemExit(7)", 7), ("import os; os.kill(os.getpid(), 9)", 128 + 9)],
)
def test_the_exit_code_is_the_scripts(tmp_path, source, code):
    """The tests in launch/ and checkpoint/ hold 2, 75 and 124."""
    write_script(tmp_path, source)
    variables = {"DMON_LOG_DIR": "elsewhere", "DMON_RUN": "named"}
    assert run(tmp_path, "--observe", "-m", "train", env=variables, check=False).code == code
    assert (tmp_path / "elsewhere/named/rank0.out").exists()
