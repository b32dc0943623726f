"""What the README, the help and the example advise ends or requeues one task of an array, and no other."""

import re

import pytest

from tests.commands import installed, refused
from tests.harness.jobs import ROOT, Job, wait_until, write_script
from tests.slurm import slurm  # noqa: F401

# The task in its argument hangs or exits with 75. The others train until a file "done" is there.
TRAIN = """
    import os, sys, time, torch
    is_chosen = os.getenv("SLURM_ARRAY_TASK_ID") == sys.argv[2]
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while not os.path.exists("done"):
        model(torch.randn(4, 2)).pow(2).mean().backward()
        optimizer.step()
        time.sleep(0.1)
        if is_chosen and os.path.exists("now"):
            sys.exit(75) if sys.argv[1] == "saves" else time.sleep(999)
"""
ONE_RANK = ["--nodes=1", "--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=1"]


def advice_in(text):
    return re.search(r"^ *(dmon wait logs/ \|\| [^#\n]*)", text, re.MULTILINE)[1].strip()


def test_the_readme_the_manual_and_the_help_give_the_same_advice():
    texts = [(ROOT / name).read_text() for name in ("README.md", "docs/commands.md")]
    assert len({advice_in(text) for text in (*texts, installed("wait", "--help").out)}) == 1


@pytest.mark.slow
def test_the_advice_on_hangs_ends_only_the_task_that_has_the_arrays_number(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, TRAIN)
    advice = advice_in((ROOT / "README.md").read_text()).replace("logs/", "logs/ --hang-after 20")
    script = f"srun python -m harness train.py hangs 1 &\n{advice}\nwait"
    array = slurm.submit(tmp_path, script, "--array=0-1")
    wait_until(lambda: [each["step"] for each in Job(tmp_path).steps()].count(30) == 2)
    (tmp_path / "now").touch()
    assert slurm.run("squeue", "-h", f"-j{array}_1", "-o%A").strip() == array
    assert slurm.wait(f"{array}_1") == "FAILED"
    assert [end["signal"] for end in Job(tmp_path).records(0, "end")] == ["SIGTERM"]
    (tmp_path / "done").touch()
    assert slurm.wait(f"{array}_0") == "COMPLETED"


@pytest.mark.slow
@pytest.mark.parametrize("task", [0, 1])
def test_the_example_requeues_only_the_task_that_has_saved(slurm, tmp_path, task):  # noqa: F811
    write_script(tmp_path, TRAIN)
    command = ["sbatch", "--parsable", "--array=0-1", *ONE_RANK, ROOT / "examples/train.sbatch"]
    array = slurm.run(*command, "train.py", "saves", task, cwd=tmp_path).strip()
    wait_until(lambda: [each["step"] for each in Job(tmp_path).steps()].count(1) == 2)
    (tmp_path / "now").touch()
    assert wait_until(lambda: {slurm.state(f"{array}_{task}")} & {"PENDING", "FAILED"}) == {"PENDING"}
    assert slurm.state(f"{array}_{1 - task}") == "RUNNING"
    slurm.run("scancel", array)


@pytest.mark.slow
def test_the_example_requeues_itself_and_not_the_array_task_that_submitted_it(slurm, tmp_path):  # noqa: F811
    """Such a job inherits the task's SLURM_ARRAY_* variables."""
    write_script(tmp_path, "raise SystemExit(75)")
    submit = f"sbatch --parsable {' '.join(ONE_RANK)} {ROOT}/examples/train.sbatch train.py > id"
    array = slurm.submit(tmp_path, f"{submit}; exec sleep 999", "--array=3")
    job_id = wait_until(lambda: (tmp_path / "id").exists() and (tmp_path / "id").read_text().strip())
    wait_until(lambda: Job(tmp_path).records(0, "end"))
    assert wait_until(lambda: {slurm.state(job_id)} & {"PENDING", "FAILED"}) == {"PENDING"}
    assert slurm.state(f"{array}_3") == "RUNNING"
    slurm.run("scancel", array, job_id)


@pytest.mark.slow
def test_stop_refuses_a_number_that_stands_for_the_waiting_tasks(slurm, tmp_path):  # noqa: F811
    script = "for step in 1 2 3 4 5; do echo step $step loss 2.$step; done; exec sleep 999"
    array = slurm.submit(tmp_path, script, "--array=0-3%1", "--output=slurm-%A.out")
    log = tmp_path / f"slurm-{array}.out"
    wait_until(lambda: log.exists() and "step 5" in log.read_text())
    assert refused(installed("stop", log, "--yes", enter=slurm.enter, cwd=tmp_path), "is a whole array")
    assert slurm.state(f"{array}_0") == "RUNNING"
    slurm.run("scancel", array)
