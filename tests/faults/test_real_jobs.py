"""Real jobs of three ranks over gloo, with a fault put in: dmon must name its cause and its rank."""

import contextlib
import os
import re
import signal
import socket
import time

import psutil
import pytest

from dmon.errors import InputError
from tests.harness.jobs import ROOT, run, started, wait_until, write_script
from tests.logs import observe

pytest.importorskip("torch")
SCRIPT = ROOT / "examples/faults.py"
# Above the 5 s after which a heartbeat carries a stack.
HANG_AFTER_S = 10


def faulty(fault, rank, *more):
    return [
        "--nproc",
        3,
        SCRIPT,
        "--batch-size",
        2,
        "--rank",
        rank,
        *(["--fault", fault] if fault else []),
        *more,
    ]


def look(folder, hang_after=None):
    with contextlib.suppress(InputError):
        return observe(folder / "logs", hang_after=hang_after).snapshot(time.time())
    return None


def hung(job):
    def verdict():
        time.sleep(0.5)
        found = look(job.folder, HANG_AFTER_S)
        assert job.process.poll() is None, job.output
        return found if found and found.state == "hung" and found.step == 19 else None

    return wait_until(verdict)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "rank", "cause", "evidence"),
    [
        ("exception", 2, "exception", "in read_label"),
        ("kill", 1, "killed", "signal 9"),
        ("segfault", 0, "segfault", "string_at"),
    ],
)
def test_a_death_is_pinned_on_the_rank_that_died_first(tmp_path, fault, rank, cause, evidence):
    run(tmp_path, *faulty(fault, rank), check=False)
    found = look(tmp_path)
    assert (found.state, found.diagnosis.cause, found.diagnosis.rank) == ("failed", cause, rank)
    assert found.diagnosis.host == socket.gethostname()
    assert evidence in found.diagnosis.evidence[0].text
    assert "2 other ranks went down with it" in found.diagnosis.message
    assert [each.rank for each in found.ranks if each.state == "failed"] == [rank]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "rank", "more", "words"),
    [
        ("sleep", 2, [], "is in load_shard (faults.py:"),
        ("spin", 0, ["--ddp", 600], "is in poll_for_file (faults.py:"),
        ("gil", 1, [], "is in decode_in_c (faults.py:"),
        ("stop", 2, [], "is stopped"),
        ("barrier", 1, ["--ddp", 600], "(faults.py:"),
    ],
)
def test_a_hang_names_the_rank_that_the_others_wait_for(tmp_path, fault, rank, more, words):
    with started(tmp_path, "--grace", 1, *faulty(fault, rank, *more)) as job:
        found = hung(job).diagnosis
    assert (found.cause, found.rank) == ("hang", rank)
    assert words in found.message
    others = ", ".join(str(each) for each in range(3) if each != rank)
    assert f"ranks {others} wait for it" in found.message
    assert found.evidence[1].text.startswith(f"ranks {others}:")


@pytest.mark.slow
def test_the_hang_is_the_cause_of_a_job_that_hang_timeout_ended(tmp_path):
    run(tmp_path, "--hang-timeout", HANG_AFTER_S, *faulty("sleep", 1), check=False)
    found = look(tmp_path)
    assert (found.state, found.diagnosis.cause, found.diagnosis.rank) == ("failed", "hang", 1)


@pytest.mark.slow
def test_a_collective_that_times_out_blames_the_rank_that_never_came(tmp_path):
    run(tmp_path, *faulty("sleep", 0, "--ddp", 20), check=False)
    found = look(tmp_path).diagnosis
    assert (found.cause, found.rank) == ("collective_timeout", 0)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "rank"), [("slow-loader", 0), ("slow-compute", 2)])
def test_a_straggler_is_told_within_100_steps(tmp_path, fault, rank):
    # On CPUs the example's compute is a sleep outside the model, which the profile may name in its place.
    why = "data loader" if fault == "slow-loader" else r"compute is slow|in step \(faults\.py"
    run(tmp_path, *faulty(fault, rank, "--at", 30, "--steps", 130, "--seconds", 0.08, "--step-seconds", 0.02))
    (alert,) = (alert for alert in look(tmp_path).alerts if alert.kind == "straggler")
    assert alert.rank == rank
    assert re.search(why, alert.message)
    assert 10 <= alert.step <= 50


def test_nan_is_pinned_on_its_first_step_and_rank(tmp_path):
    run(tmp_path, *faulty("nan", 1, "--steps", 45), check=False)
    found = look(tmp_path)
    assert [(alert.rank, alert.step) for alert in found.alerts if alert.kind == "nan_loss"] == [(1, 20)]
    assert (found.state, found.diagnosis.cause, found.diagnosis.rank) == ("failed", "nan_loss", 1)


@pytest.mark.slow
def test_a_long_evaluation_on_rank_0_alone_is_no_hang(tmp_path):
    states = set()
    with started(tmp_path, *faulty("long-eval", 0, "--seconds", 2 * HANG_AFTER_S, "--steps", 40)) as job:
        while job.process.poll() is None:
            states.add(found.state if (found := look(tmp_path, HANG_AFTER_S)) else None)
            time.sleep(0.5)
    assert "running" in states
    assert "hung" not in states
    assert (look(tmp_path).state, look(tmp_path).diagnosis) == ("finished", None)


@pytest.mark.parametrize(("overflows", "state"), [("step >= 10", "failed"), ("step % 10 < 3", "finished")])
def test_steps_that_the_scaler_all_skips_have_diverged(tmp_path, overflows, state):
    source = f"""
        import torch
        model, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for step in range(1, 66):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1, 1)).square().sum()).backward()
            model.bias.grad *= float("inf") if {overflows} else 1
            scaler.step(optimizer)
            scaler.update()
    """
    run(tmp_path, "--nproc", 1, write_script(tmp_path, source))
    found = look(tmp_path)
    assert (found.state, [alert.step for alert in found.alerts]) == (state, [10] * (state == "failed"))


UPLOADS = {
    "output": "for _ in range(22): print('uploading'); time.sleep(1)",
    "child": "subprocess.run(['timeout', '22', 'sh', '-c', 'while :; do :; done'])",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", UPLOADS)
def test_work_after_the_last_step_is_no_hang_for_dmon_or_the_launcher(tmp_path, kind):
    source = f"""
        import subprocess, sys, time, torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in torch.utils.data.DataLoader(torch.ones(4, 1)):
            model(batch).sum().backward()
            optimizer.step()
        {UPLOADS[kind]}
    """
    seen = set()
    with started(tmp_path, "--nproc", 1, "--hang-timeout", 16, write_script(tmp_path, source)) as job:
        while job.process.poll() is None:
            seen.add((found.state, found.remark or "") if (found := look(tmp_path, 16)) else ("", ""))
            time.sleep(0.5)
    assert "hung" not in dict(seen) and any(kind in remark for _, remark in seen), seen
    assert look(tmp_path).state == "finished"


@pytest.mark.slow
def test_a_healthy_job_raises_nothing(tmp_path):
    """Its steps are mostly a sleep, so that other work on the machine cannot really slow it."""
    run(tmp_path, "--nproc", 2, SCRIPT, "--batch-size", 2, "--steps", 150, "--step-seconds", 0.4)
    found = look(tmp_path)
    assert (found.state, found.diagnosis, len(found.eval_loss)) == ("finished", None, 3)
    assert [alert.message for alert in found.alerts] == []


@pytest.mark.slow
def test_a_good_restart_is_no_failure_and_counts_the_steps_lost(tmp_path):
    run(
        tmp_path,
        "--max-restarts",
        1,
        *faulty("kill", 1, "--at", 140, "--steps", 160, "--once", tmp_path / "once"),
    )
    found = look(tmp_path)
    assert (found.state, found.diagnosis, found.attempts, found.steps_lost) == ("finished", None, 2, 39)
    assert found.loss.step.tolist() == list(range(1, 161))
    assert 0 < found.goodput < 1
    (failure,) = (event for event in found.events if event.kind == "failure")
    assert "rank 1" in failure.text


@pytest.mark.slow
def test_a_node_that_falls_silent_is_named(tmp_path):
    """The second node is frozen whole, launcher and rank, as a lost power supply or network leaves it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def node(index):
        where = ["--nnodes", 2, "--node-rank", index, "--master-addr", "127.0.0.1", "--master-port", port]
        return started(
            tmp_path, "--name", "run", "--grace", 1, *where, "--nproc", 1, SCRIPT, "--steps", 10**6
        )

    with node(0) as first, node(1) as second:
        first.until(lambda: len(first.steps(1)) > 5)
        frozen = [
            psutil.Process(second.process.pid),
            *psutil.Process(second.process.pid).children(recursive=True),
        ]
        for process in frozen:
            process.suspend()
        try:
            found = wait_until(
                lambda: time.sleep(0.5) or ((run := look(tmp_path, HANG_AFTER_S)) and run.diagnosis)
            )
        finally:
            for process in frozen:
                os.kill(process.pid, signal.SIGKILL)
    assert (found.cause, found.rank) == ("hang", 1)
    assert "no heartbeat" in found.message
