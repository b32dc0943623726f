# ruff: noqa: F811
import io
import os
import socket
import sys
import time

import psutil
import pytest

from tests import logs
from tests.commands import dmon, refused, running, steps_text  # noqa: F401
from tests.harness.jobs import started, write_script


@pytest.fixture
def innocent():
    with running("/bin/sleep", "999") as process:
        yield psutil.Process(process.pid)
        assert process.poll() is None


def forge(folder, pid, pid_started, host=None):
    logs.write_run(folder, 1, 5, began=time.time() - 5, end=None)
    launch = {"v": 1, "host": host or socket.gethostname(), "pid": pid, "pid_started": pid_started}
    logs.append(folder / "node-a.jsonl", logs.record("launch", time.time() - 6, **launch))


def test_a_real_job_is_ended_only_after_a_yes(dmon, tmp_path, monkeypatch):
    write_script(tmp_path, "import harness, time; harness.log(up=1); time.sleep(999)")
    with started(tmp_path, "train.py") as job:
        job.until(lambda: job.records(0, "metrics"))

        def answer(text):
            monkeypatch.setattr(sys, "stdin", io.StringIO(text))
            return dmon("stop")

        assert refused(answer(""), "Nobody answered", "--yes")
        assert "Nothing was stopped" in answer("\n").out
        assert job.process.poll() is None
        assert f"SIGTERM to the launcher, process {job.process.pid}" in answer("y\n").out
        job.wait()
    assert job.records(0, "end")[0]["status"] == "stopped"
    assert refused(dmon("stop", "--yes"), "already ended")


def test_a_reused_pid_is_refused(dmon, tmp_path, innocent):
    forge(tmp_path / "logs", innocent.pid, innocent.create_time() - 500)
    assert refused(dmon("stop", "--yes"), "pid has been reused")


def test_a_process_that_does_not_write_the_log_is_refused(dmon, tmp_path):
    (tmp_path / "logs").mkdir()
    with (tmp_path / "logs/notes").open("w") as notes, running("/bin/sleep", "999", stdout=notes) as process:
        forge(tmp_path / "logs", process.pid, psutil.Process(process.pid).create_time())
        assert refused(dmon("stop", "--yes"), "does not write")
        assert process.poll() is None


def test_a_launcher_on_another_host_is_refused(dmon, tmp_path, innocent):
    forge(tmp_path / "logs", innocent.pid, innocent.create_time(), host="elsewhere")
    assert refused(dmon("stop", "--yes"), "launched on elsewhere")


def test_another_users_log_is_refused(dmon, tmp_path, innocent, monkeypatch):
    forge(tmp_path / "logs", innocent.pid, innocent.create_time())
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert refused(dmon("stop", "--yes"), "belongs to another user")


def test_stop_refuses_several_runs_and_a_run_without_a_job(dmon, tmp_path):
    (tmp_path / "train.log").write_text(steps_text(1, 5))
    (tmp_path / "slurm-5.out").write_text(steps_text(1, 7))
    assert refused(dmon("stop", ".", "--yes"), "several runs")
    assert refused(dmon("stop", "train.log", "--yes"), "cannot tell what to end")
    assert refused(dmon("stop", "slurm-5.out", "--yes"), "job 5", "does not answer")
