# ruff: noqa: F811
import json
import math
import os
import re
import shlex
import subprocess
import sys
import time

import pytest

from dmon.catalog import Query
from dmon.live.monitor import Monitor
from dmon.slurm import commands, jobs
from dmon.slurm.scontrol import parse_job
from dmon.slurm.watch import JobWatch
from tests import logs
from tests.commands import dmon, installed, refused, running, steps_text  # noqa: F401
from tests.harness.jobs import Job, wait_until, write_script
from tests.screens import Terminal
from tests.slurm import slurm  # noqa: F401

# The installed command, but with Slurm asked every second, so that a job's life takes no minutes.
HASTY = [
    sys.executable,
    "-c",
    "import sys, dmon.slurm.jobs as s, tui.cli; s.ASK_EVERY_S = 1; sys.exit(tui.cli.main())",
]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
# A step a second, of a million.
ENDLESS = 'n=0; while n=$((n + 1)); do echo "$(date "+%F %T") step $n/1000000 loss 2.5"; sleep 1; done'


def printing(text):
    return f"printf %s {shlex.quote(text)}"


@pytest.mark.slow
def test_the_screen_follows_a_job_from_the_queue_to_its_cancellation(slurm, tmp_path):
    job_id = slurm.submit(tmp_path, ENDLESS, "--hold", "--time=10", "--output=custom name.txt")
    (queued,) = json.loads(slurm.run("dmon", "status", "--job", job_id, "--json"))["runs"]
    assert (queued["state"], queued["step"]) == ("queued", None)
    with Terminal(*slurm.enter, *HASTY, "--job", job_id, size=(120, 24)) as terminal:
        terminal.wait_for(f"Job {job_id} is queued: JobHeld")
        slurm.run("scontrol", "release", job_id)
        terminal.wait_for(lambda text: re.search(rf"job {job_id} running, \d min left", text))
        terminal.wait_for("past the job's time limit")
        assert "told to stop" in slurm.run("dmon", "stop", "--job", job_id, "--yes")
        terminal.wait_for(f"job {job_id} cancelled")
        terminal.wait_for("STOPPED")


@pytest.mark.slow
def test_wait_continues_through_a_requeue_and_takes_the_end_from_slurm(slurm, tmp_path):
    script = f'{printing(steps_text(1, 9))}; [ -n "$SLURM_RESTART_COUNT" ] || sleep 999'
    job_id = slurm.submit(tmp_path, script, "--requeue", "--hold")
    with running(*slurm.enter, *HASTY, "wait", "--job", job_id, **PIPES) as waiting:
        assert "is queued: JobHeld" in waiting.stderr.readline()
        slurm.run("scontrol", "release", job_id)
        log = tmp_path / f"slurm-{job_id}.out"
        wait_until(lambda: log.exists() and log.read_text())
        slurm.run("scontrol", "requeue", job_id)
        assert any("queued again" in line for line in waiting.stderr)
        # Slurm can fail a requeued job that starts in the second it ended.
        slurm.run("scontrol", "update", f"job={job_id}", "StartTime=now+3")
        assert waiting.wait() == 0
        assert "Finished at step 9" in waiting.stdout.read()


@pytest.mark.slow
def test_wait_ends_with_a_job_that_never_logged(slurm, tmp_path):
    job_id = slurm.submit(tmp_path, "true", "--hold")
    slurm.run("scancel", job_id)
    done = installed("wait", "--job", job_id, enter=slurm.enter, cwd=tmp_path)
    assert done.code == 1 and "CANCELLED" in done.err


@pytest.mark.slow
def test_wait_inside_a_job_takes_that_jobs_output_whatever_its_name(slurm, tmp_path):
    (tmp_path / "neighbour.log").write_text(steps_text(1, 5))
    job_id = slurm.submit(tmp_path, f"{printing(steps_text(1, 100))}; dmon wait .", "--output=mine.log")
    assert slurm.wait(job_id) == "COMPLETED", (tmp_path / "mine.log").read_text()


@pytest.mark.slow
def test_stop_cancels_the_runs_own_task_and_no_job_that_a_log_merely_names(slurm, tmp_path):
    write_script(tmp_path, "import harness, time; harness.log(up=1); time.sleep(999)")
    script = '[ "$SLURM_ARRAY_TASK_ID" = 0 ] && exec sleep 999; srun python -m harness train.py'
    array = slurm.submit(tmp_path, script, "--array=0-1", "--nodelist=node01")
    wait_until(lambda: Job(tmp_path).records(0, "metrics"))
    # The last task bears the array's own number, with which scancel would end them all.
    assert Job(tmp_path).records(0, "start")[0]["job_id"] == array
    innocent = slurm.run("squeue", "-h", f"-j{array}_0", "-o%A").strip()
    logs.write_run(tmp_path / "forged", began=time.time(), step_s=0.001, end=None, job_id=innocent)

    def stop(path):
        return installed("stop", path, "--yes", enter=slurm.enter, cwd=tmp_path)

    assert refused(stop("forged"), "Nothing shows that job")
    assert stop("logs").code == 0
    assert slurm.wait(f"{array}_1") == "CANCELLED" and slurm.state(f"{array}_0") == "RUNNING"
    assert refused(stop("logs"), "already ended")


@pytest.fixture
def scontrol(tmp_path):
    """Puts a stand-in on the `dmon` fixture's path, and gives the file in which it notes each question."""

    def install(body):
        (tmp_path / "bin").mkdir(exist_ok=True)
        (tmp_path / "bin/scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/.asked\n{body}\n')
        (tmp_path / "bin/scontrol").chmod(0o755)
        return tmp_path / ".asked"

    return install


def answer(state, more=""):
    return printing(f"JobId=5 JobName=x JobState=FAILED\n   JobState={state} Reason=Priority {more}\n")


def test_the_controller_is_asked_twice_a_minute_at_most(dmon, scontrol, tmp_path, monkeypatch):
    (tmp_path / "slurm-5.out").write_text(steps_text(1, 5))
    asked = scontrol(answer("RUNNING", f"\n   StdOut={tmp_path}/slurm-5.out"))
    query, began = Query((), job="5"), time.monotonic()
    monitor = Monitor(query)
    for second in range(120):
        monkeypatch.setattr(time, "monotonic", lambda second=second: began + second)
        update = monitor.updater.tick()
        query.slurm.wait_for("5")
    assert (update.run.step, update.job.state) == (5, "RUNNING")
    assert asked.read_text() == "show job 5\n" * 4


@pytest.mark.parametrize(("state", "code"), [("COMPLETED", 0), ("TIMEOUT", 0), ("OUT_OF_MEMORY", 1)])
def test_a_plain_log_at_its_last_step_has_failed_if_its_job_then_died(dmon, scontrol, tmp_path, state, code):
    (log := tmp_path / "slurm-5.out").write_text(steps_text(1, 100))
    os.utime(log, (time.time() - 30,) * 2)
    scontrol(answer(state, f"\n   StdOut={log}"))
    assert dmon("wait", "--job", 5).code == code


def test_a_controller_that_hangs_blocks_nothing(dmon, scontrol, tmp_path, monkeypatch):
    (tmp_path / "slurm-5.out").write_text(steps_text(1, 100))
    scontrol("exec /bin/sleep 999")
    monkeypatch.setattr(commands, "TIMEOUT_S", 0.2)
    assert "FINISHED" in dmon("status", "--job", 5).out
    monitor = Monitor(Query((tmp_path,)))
    update = wait_until(lambda: (update := monitor.updater.tick()).run and update.loading is None and update)
    assert (update.run.state, update.job) == ("finished", None)


def test_an_answer_is_kept_until_slurm_gives_another(dmon, scontrol, monkeypatch):
    monkeypatch.setattr(jobs, "ASK_EVERY_S", 0)
    watch = JobWatch()
    scontrol(answer("PENDING"))
    assert watch.job("5", 60).queued
    scontrol("echo Unable to contact slurm controller >&2; exit 1")
    assert watch.job("5", 60).queued
    scontrol("echo slurm_load_jobs error: Invalid job id specified >&2; exit 1")
    assert watch.job("5", 60) is None


def test_only_a_job_id_from_a_log_reaches_a_command_line(dmon, scontrol, tmp_path):
    asked = scontrol(answer("RUNNING"))
    logs.write_run(tmp_path / "logs", began=time.time() - 50, end=None, job_id="--user=root")
    assert refused(dmon("stop", "--yes"), "does not answer") and not asked.exists()


def test_another_users_job_is_not_cancelled(dmon, scontrol, tmp_path):
    (tmp_path / "slurm-5.out").write_text(steps_text(1, 5))
    scontrol(answer("RUNNING", f"UserId=other(987654)\n   StdOut={tmp_path}/slurm-5.out"))
    assert refused(dmon("stop", "slurm-5.out", "--yes"), "Job 5 belongs to another user")


def test_a_requeued_job_shows_as_queued_and_then_as_starting(dmon, scontrol, tmp_path):
    folder, long_ago = tmp_path / "logs/run", time.time() - 100
    logs.write_run(
        folder, end="stopped", job_id="5", change=lambda _, step: step == 50 and {"loss": math.nan}
    )
    for file in folder.iterdir():
        os.utime(file, (long_ago, long_ago))
    scontrol(answer("PENDING", f"Restarts=1\n   WorkDir={tmp_path}"))
    assert dmon("status", "--job", 5).out.splitlines()[1] == "Job 5 is queued again: Priority."
    logs.append(folder / "node-a.jsonl", logs.record("launch", time.time(), v=1, host="a", pid=1, job_id="5"))
    scontrol(answer("RUNNING", f"Restarts=1 StartTime={long_ago + 50:.0f}\n   WorkDir={tmp_path}"))
    assert "STARTING" in dmon("status", "--job", 5).out
    assert dmon("wait", "--job", 5, "--timeout", 0.1).code == 4


def job_with(state="RUNNING", output="x", ids="JobId=812"):
    fields = f"UserId=ana(5) JobState={state} Restarts=2 BatchHost=gpu7\n WorkDir=/w\n StdOut={output}\n"
    return parse_job(f"{ids} JobName=big run\n {fields}", "812", 0.0)


def test_only_slurms_final_states_end_a_job():
    assert all(job_with(state).queued for state in ("EXPEDITING", "RESV_DEL_HOLD", "REQUEUE_FED"))
    assert all(job_with(state).active for state in ("STAGE_OUT", "REVOKED", "OF_A_LATER_RELEASE"))
    assert not any(job_with(state).active for state in ("BOOT_FAIL", "DEADLINE", "FAILED"))


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("/o/%x-%J.%s", "/o/big run-812.batch"),
        ("%u/%N-%n-%2t.%r", "/w/ana/gpu7-0-00.2"),
        ("/o/%5A_%3a_%b_%4N", "/o/00800_013_3_gpu7"),
        ("/o/%99j", "/o/0000000812"),
        ("/o/5%%j-%q", "/o/5%j-%q"),
        ("/o/\\%j-%u", "/o/%j-%u"),
    ],
)
def test_an_output_pattern_is_expanded_as_slurm_does(pattern, path):
    job = job_with(output=pattern, ids="JobId=812 ArrayJobId=800 ArrayTaskId=13")
    assert str(job.outputs[0]) == path
