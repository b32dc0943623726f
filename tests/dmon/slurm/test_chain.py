# ruff: noqa: F811
import json

import pytest

from tests.slurm import slurm  # noqa: F401

# It saves every 20 steps, and a job is cancelled 30 steps after its start. It prints no times.
TRAIN = """
import json, math, os, random, time
done = json.load(open("ckpt.json")) if os.path.exists("ckpt.json") else 0
for step in range(done + 1, 61):
    print(f"step {step}/60 loss {2 + 6 * math.exp(-step / 30) + random.gauss(0, 0.02):.4f}", flush=True)
    if step % 20 == 0:
        with open("ckpt.json", "w") as file:
            json.dump(step, file)
    if step == done + 30:
        os.system("scancel $SLURM_JOB_ID")
        time.sleep(999)
"""


@pytest.mark.slow
def test_jobs_that_depend_on_each_other_are_one_run(slurm, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    options = ("--job-name=gpt", "--dependency=singleton", "--output=%x-%j.out", "--error=%x-%j.err")
    jobs = [slurm.submit(tmp_path, "python train.py", *options) for _ in range(3)]
    assert [slurm.wait(job) for job in jobs] == ["CANCELLED", "CANCELLED", "COMPLETED"]
    (run,) = json.loads(slurm.run("dmon", "status", tmp_path, "--json"))["runs"]
    assert [part["name"] for part in run["parts"]] == [f"gpt-{job}.out" for job in jobs]
    assert (run["state"], run["attempts"], run["steps_lost"], run["loss"]["points"]) == (
        "finished",
        3,
        20,
        60,
    )
    (first,) = json.loads(slurm.run("dmon", "status", "--job", jobs[0], "--json"))["runs"]
    assert (first["state"], first["step"], first["parts"]) == ("stopped", 30, [])
