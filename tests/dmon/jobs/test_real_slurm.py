"""`dmon jobs` on a real Slurm with accounting."""

# ruff: noqa: F811
import json
import sys

import pytest

from tests.commands import steps_text
from tests.dmon.jobs.test_list import CRASH
from tests.dmon.slurm.test_jobs import HASTY, printing
from tests.harness.jobs import wait_until, write_script
from tests.slurm import slurm_with_accounting  # noqa: F401

pytestmark = pytest.mark.slow
USERS_DEFAULTS = {
    "SQUEUE_STATES": "PD",
    "SQUEUE_FORMAT": "%i",
    "SACCT_FORMAT": "JobID",
    "SLURM_TIME_FORMAT": "relative",
}


@pytest.fixture
def slurm(slurm_with_accounting):
    return slurm_with_accounting


def listed(slurm):
    answer = slurm.run("dmon", "jobs", "--json", cwd="/", env=USERS_DEFAULTS)
    return {job["job_id"]: job for job in json.loads(answer)["jobs"]}


def wait_until_accounted(slurm, job_id, count=1):
    def have_ended():
        # A short job's folder is recorded some seconds after its end.
        records = slurm.run("sacct", "-nXP", f"-j{job_id}", "-oState,WorkDir").splitlines()
        is_whole = all("|/" in each and not each.startswith(("PENDING", "RUNNING")) for each in records)
        return len(records) == count and is_whole

    wait_until(have_ended)


def forgetful(tmp_path):
    """A command prefix under which the controller seems to have forgotten all jobs, as it does in time."""
    (folder := tmp_path / "bin").mkdir(exist_ok=True)
    for command, script in (("squeue", ""), ("scontrol", "echo Invalid job id specified >&2; exit 1")):
        (folder / command).write_text(f"#!/bin/sh\n{script}\n")
        (folder / command).chmod(0o755)
    return ["sh", "-c", f'PATH={folder}:$PATH exec "$@"', "sh"]


def test_every_kind_of_job_is_listed_with_its_log(slurm, tmp_path):
    (tmp_path / "o").mkdir()
    name, trains = "a|b\nc [red]\x1b[31m", printing(steps_text(1, 100))
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\n#SBATCH --output=o/%x.%u.%N.%6j.txt\n{trains}\n")
    script = slurm.run("sbatch", "--parsable", "job.sh", cwd=tmp_path).strip()
    named = slurm.submit(tmp_path, trains, "-J", name, "-o", "o/%x-%j.out")
    early = slurm.submit(
        tmp_path, f"{sys.executable} -c 'import absent'; true", "-o", "early.out", "-e", "early.err"
    )
    no_folder = slurm.submit(tmp_path, trains, "-o", "absent/%j.out")
    parts = slurm.submit(tmp_path, trains, "-n1", ":", "-n1")
    array = slurm.submit(tmp_path, f"[ $SLURM_ARRAY_TASK_ID = 1 ] && exit 3; {trains}", "--array=0-2")
    (tmp_path / "old.out").write_text(steps_text(1, 5))
    held = slurm.submit(tmp_path, trains, "--hold", "--array=4-8:2%2", "-o", "old.out")
    for job_id, count in ((script, 1), (named, 1), (early, 1), (no_folder, 1), (parts, 2), (array, 3)):
        wait_until_accounted(slurm, job_id, count)
    found = listed(slurm)
    assert [(job["reason"], job["run"]) for key, job in found.items() if key.startswith(f"{held}_")] == [
        ("JobHeldUser", None)
    ] * 3
    slurm.run("scancel", held)
    cancelled = listed(slurm)[f"{held}_6"]
    assert (cancelled["slurm_state"], cancelled["log"], cancelled["trouble"]) == ("CANCELLED", None, None)
    answer = slurm.run(*forgetful(tmp_path), "dmon", "jobs", "--json", cwd="/")
    later = {job["job_id"]: job for job in json.loads(answer)["jobs"]}
    assert "FINISHED" in slurm.run(*forgetful(tmp_path), "dmon", "status", "--job", f"{parts}+0", cwd="/")
    for jobs in (found, later):
        for job_id in (script, named, f"{parts}+0", f"{array}_0", f"{array}_2"):
            assert (jobs[job_id]["run"]["state"], jobs[job_id]["trouble"]) == ("finished", None)
        assert jobs[named]["name"] == name and f"{parts}+1" not in jobs
        assert "ModuleNotFoundError" in jobs[early]["verdict"] and jobs[early]["slurm_state"] == "COMPLETED"
        assert "JobLaunchFailure" in jobs[no_folder]["verdict"]
        assert "exit code 3" in jobs[f"{array}_1"]["verdict"]
        assert {key for key, job in list(jobs.items())[:3]} == {early, no_folder, f"{array}_1"}


def test_wait_follows_an_array_to_its_last_task(slurm, tmp_path):
    script = f"[ $SLURM_ARRAY_TASK_ID = 0 ] && {printing(CRASH)} && exit 1; {printing(steps_text(1, 100))}"
    array = slurm.submit(tmp_path, script, "--array=0-2%1", "-o", "%j.txt")
    output = slurm.run("sh", "-c", '"$@"; echo code $?', "sh", *HASTY, "wait", "--job", array, cwd="/")
    assert "KeyError" in output and output.count("Finished at step 100") == 2 and "code 1" in output
    assert "1 failed, 2 finished" in slurm.run("dmon", "status", "--job", array, cwd="/")


def test_each_job_of_a_run_has_its_own_fate(slurm, tmp_path):
    training = """
import sys, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
assert not sys.argv[1:], "bad shard"
"""
    write_script(tmp_path, training)
    launch = "python -m harness --log-dir far --name gpt train.py"
    first = slurm.submit(tmp_path, f"{launch} die")
    second = slurm.submit(tmp_path, launch, f"--dependency=afterany:{first}")
    observed = slurm.submit(tmp_path, "dmon run --log-dir other python train.py")
    for job_id in (second, observed):
        wait_until_accounted(slurm, job_id)
    found = listed(slurm)
    runs = [found[job_id]["run"] for job_id in (first, second, observed)]
    assert [(run["state"], run["step"]) for run in runs] == [("failed", 5), ("finished", 10), ("finished", 5)]
    assert "bad shard" in found[first]["verdict"] and f"Job {second} went on" in found[first]["verdict"]


def test_a_lost_node_is_the_cause_also_once_the_controller_has_forgotten(slurm, tmp_path):
    job_id = slurm.submit(
        tmp_path, f"{printing(steps_text(1, 9))}; sleep 999", "--no-requeue", "-w", "node02"
    )
    wait_until(lambda: (log := tmp_path / f"slurm-{job_id}.out").exists() and log.read_text())
    slurm.run("scontrol", "update", "nodename=node02", "state=down", "reason=test")
    wait_until_accounted(slurm, job_id)
    slurm.run("scontrol", "update", "nodename=node02", "state=resume", check=False)
    (run,) = json.loads(slurm.run(*forgetful(tmp_path), "dmon", "status", "--job", job_id, "--json"))["runs"]
    assert (run["state"], run["diagnosis"]["cause"]) == ("failed", "node_failure")
    assert {"file": "sacct", "line": None, "text": f"{job_id} NODE_FAIL node02"} in run["diagnosis"][
        "evidence"
    ]
