"""`harness.resume`: a job that is killed and restarted ends as one that never was."""

import shutil
import signal
from pathlib import Path

import pytest
import torch

from harness.checkpoint import files
from harness.errors import Refusal
from tests.harness.jobs import run, started, write_script

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Each argument is a step after which rank 0 is killed, once.
EPOCHS = """
    import os, random, signal, sys, numpy, torch, harness
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
    parts = dict(model=model, optimizer=optimizer, scheduler=scheduler)
    state = harness.resume(**parts, extra={"seen": 0}, every=2, keep=2, folder="kept")
    size = 12 * int(os.environ.get("WORLD_SIZE", 1))
    loader = torch.utils.data.DataLoader(torch.randn(size, 4), batch_size=2, shuffle=True)
    for epoch in EPOCHS:
        for batch in loader:
            optimizer.zero_grad()
            (model(batch) - random.random() - numpy.random.rand()).pow(2).mean().backward()
            optimizer.step()
            scheduler.step()
            state.extra["seen"] += 1
            mark = str(state.extra["seen"])
            if mark in sys.argv and os.environ.get("RANK", "0") == "0" and not os.path.exists(mark):
                open(mark, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
        torch.rand(1)
    print("result", state.extra, [parameter.tolist() for parameter in model.parameters()])
"""
STEPS = """
    import os, time, torch, harness
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    state = harness.resume(model=model, optimizer=optimizer)
    for step in state.steps(120):
        optimizer.zero_grad()
        (model(torch.randn(4, 2)) - torch.randn(4, 1)).pow(2).mean().backward()
        optimizer.step()
        if step > state.step + 2 and os.path.exists("slow"):
            time.sleep(0.5)
    print("result", model.weight.tolist())
"""


def result(job, rank=0):
    return job.out(rank).rpartition("result")[2].splitlines()[0]


def folders(tmp_path, source):
    for name in ("whole", "broken"):
        (tmp_path / name).mkdir()
        write_script(tmp_path / name, source)
    return tmp_path / "whole", tmp_path / "broken"


@pytest.mark.slow
@pytest.mark.parametrize(("nproc", "epochs"), [(2, "state.epochs(3)"), (1, "range(state.epoch, 3)")])
def test_killed_in_mid_epoch_and_at_its_end_it_reaches_the_same_weights(tmp_path, nproc, epochs):
    whole, broken = folders(tmp_path, EPOCHS.replace("EPOCHS", epochs))
    options = ["--nproc", nproc, "--seed", 1, "--name", "run", "--max-restarts", 2, "train.py"]
    expected, job = run(whole, *options), run(broken, *options, 9, 13)

    assert len(job.records(0, "start")) == 3
    assert {result(job, rank) for rank in range(nproc)} == {result(expected)}
    assert job.steps()[-1]["step"] == 18
    # A killed rank loses its last second of records, and only `state.epochs` tells the total again.
    told = job if epochs.startswith("state.epochs") else expected
    assert {info["total_steps"] for info in told.records(0, "info") if "total_steps" in info} == {18}
    kept = sorted((broken / "kept/run").iterdir())
    assert [torch.load(path, weights_only=True)["step"] for path in kept] == [16, 18]


@pytest.mark.slow
def test_preempted_twice_it_saves_at_one_step_and_keeps_one_rising_curve(tmp_path):
    whole, broken = folders(tmp_path, STEPS)
    options = ["--name", "run", "--max-restarts", 1, "--grace", 200, "train.py"]
    (broken / "slow").touch()
    for attempt, number in enumerate([signal.SIGUSR1, signal.SIGTERM]):
        with started(broken, "--nproc", 2, *options) as job:
            job.until(
                lambda n=attempt: len(job.records(1, "start")) > n and job.records(1)[-1]["event"] == "step"
            )
            job.process.send_signal(number)
            assert job.wait().code == 75, job.output
        assert (
            job.records(0, "checkpoint")[-1]["step"] == job.steps(0)[-1]["step"] == job.steps(1)[-1]["step"]
        )
        assert job.records(1, "end")[-1]["signal"] == number.name
    (broken / "slow").unlink()
    job = run(broken, "--nproc", 2, *options)
    assert [step["step"] for step in job.steps(1)] == list(range(1, 121))
    assert result(job) == result(run(whole, "--nproc", 2, *options))


@pytest.mark.slow
def test_a_script_that_resumes_by_itself_goes_on_from_its_optimizers_step(tmp_path):
    source = """
        import os, signal, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        done = 0
        if os.path.exists("own.pt"):
            done, state = torch.load("own.pt")
            optimizer.load_state_dict(state)
        for step in range(done + 1, 9):
            model(torch.randn(4, 2)).pow(2).mean().backward()
            optimizer.step()
            if step == done + 3:
                torch.save((step, optimizer.state_dict()), "own.pt")
            if step == done + 4:
                os.kill(os.getpid(), signal.SIGTERM)
    """
    job = run(tmp_path, "--max-restarts", 2, write_script(tmp_path, source))
    assert [step["step"] for step in job.steps()] == [1, 2, 3, 4, 4, 5, 6, 7, 7, 8]


def test_a_version_1_checkpoint_still_resumes(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "logs/old/checkpoints")
    job = run(tmp_path, "--name", "old", FIXTURES / "checkpoint_v1.py")
    assert [step["step"] for step in job.steps()] == [5, 6, 7]
    resumed = result(job)
    shutil.rmtree(tmp_path / "logs")
    assert resumed == result(run(tmp_path, FIXTURES / "checkpoint_v1.py"))


@pytest.mark.slow
def test_a_loop_with_no_place_to_save_is_refused_with_the_way_out(tmp_path):
    script = write_script(tmp_path, STEPS.replace("state.steps(120)", "range(state.step, 120)"))
    job = run(tmp_path, script, check=False)
    assert (job.code, "state.steps(total)" in job.output, "Traceback" in job.output) == (2, True, False)


def test_what_would_not_load_is_refused_at_the_save_and_the_old_checkpoint_stays(tmp_path):
    old = files.write(tmp_path, {"step": 1}, keep=1)
    with pytest.raises(Refusal, match="PosixPath"):
        files.write(tmp_path, {"step": 2, "parts": {"config": tmp_path}}, keep=1)
    assert list(tmp_path.iterdir()) == [old]
