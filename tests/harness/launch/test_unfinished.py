"""A new job says that it begins from step 0 where an unfinished run of its command could be continued."""

import json
import os
from itertools import count

import pytest

from harness.checkpoint import files
from harness.launch import run_folder
from harness.launch.options import Options
from harness.rank import unfinished
from tests.harness.jobs import read_records, write_script
from tests.slurm import slurm  # noqa: F401

TRAIN = """
    import os, signal, torch, harness
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in harness.resume(model=model, optimizer=optimizer, every=2, folder="saved").steps(5):
        if step == 3 and "DIES" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.randn(4, 2)).pow(2).mean().backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_a_chain_of_jobs_is_told_the_name_that_continues(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, TRAIN)
    first = slurm.submit(tmp_path, "DIES=1 srun python -m harness train.py")
    second = slurm.submit(tmp_path, "srun -n2 python -m harness train.py", "-n2", f"-dafterany:{first}")
    third = slurm.submit(tmp_path, f"python -m harness --name train-{first} train.py", f"-dafterany:{second}")
    assert slurm.wait(third) == "COMPLETED"

    outputs = [(tmp_path / f"slurm-{job}.out").read_text() for job in (first, second, third)]
    assert [output.count("begins from step 0") for output in outputs] == [0, 1, 0], outputs
    assert f"checkpoint of step 2. To continue that one, give --name train-{first}\n" in outputs[1]
    assert "resuming from step 2" in outputs[2]
    records = read_records(tmp_path / f"logs/train-{second}/rank0.jsonl")
    assert any("begins from step 0" in record.get("message", "") for record in records)


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Makes a run as a launcher does, each later than the one before."""
    times = count(1)

    def make_run(name, step=0, events=(), args=(), seed=None, task=None, is_live=False):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        run = run_folder.claim(Options("train.py", args, log_dir=tmp_path, name=name, seed=seed), None)
        if not is_live:  # This process holds the lock for good, so a copy takes its place.
            lock = run / run_folder.LOCK_NAME
            owner = lock.read_bytes()
            lock.unlink()
            lock.write_bytes(owner)
        records = [
            {"event": "start"} if each == "start" else {"event": "end", "status": each} for each in events
        ]
        (run / "rank0.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records) + '{"ev')
        os.utime(run / "rank0.jsonl", (next(times),) * 2)
        if step:
            files.write(run / "checkpoints", {"step": step}, keep=3)
        return run

    return make_run


def advised(run):
    notice = unfinished.notice(run, lambda each: each / "checkpoints")
    return notice and notice.partition("give --name ")[2]


@pytest.mark.parametrize(
    ("earlier", "is_named"),
    [
        ({"events": ["start"]}, True),
        ({"events": ["start", "stopped"]}, True),
        ({"events": ["start", "finished", "start"]}, True),
        ({"events": ["start", "failed", "start", "finished"]}, False),
        ({"step": 0}, False),
        ({"is_live": True}, False),
        ({"args": ("--lr", "1")}, False),
        ({"seed": 1}, False),
    ],
)
def test_only_an_unfinished_run_of_the_same_command_with_a_checkpoint_is_named(make, earlier, is_named):
    make("first try", **{"step": 5} | earlier)
    assert advised(make("new")) == ("'first try'" if is_named else None)


def test_the_run_that_got_furthest_since_the_last_finished_one_is_named(make):
    make("abandoned", 90)
    make("done", 99, ["finished"])
    make("far", 50)
    make("near", 10)
    damaged = files.write(make("damaged") / "checkpoints", {"step": 70}, keep=3)
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert advised(make("new")) == "far"


def test_an_arrays_task_is_told_of_its_own_earlier_run_before_any_others(make):
    make("train-7_0", 5, task=0)
    assert advised(make("train-7_1", 9, task=1)) == "train-7_0"
    assert advised(make("train-8_0", task=0)) == "train-7_0"
