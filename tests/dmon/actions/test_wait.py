# ruff: noqa: F811
import json
import math
import os
import subprocess
import tempfile
import threading
import time

import pytest

from dmon.actions import on_alert, run_waiter, wait
from dmon.catalog import Query, live_runs
from dmon.health import silence
from dmon.model.reading import log_file
from tests import logs
from tests.commands import dmon, installed, refused, running, steps_text  # noqa: F401
from tests.harness.jobs import wait_until
from tests.screens import DMON

TRACEBACK = "Traceback (most recent call last):\n  File \"t.py\", line 3, in f\n    g()\nKeyError: 'a'\n"
LOGGED = "ERROR no fused kernels\n" + TRACEBACK.replace("in f", "in <module>")
UNCAUGHT = TRACEBACK.replace("in f", "in <module>").replace("g()", "main()")
REQUEUED = "slurmstepd: error: *** JOB 7 ON node01 CANCELLED AT 2026-01-01T10:00:00 DUE TO JOB REQUEUE ***\n"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(wait, "POLL_S", 0.02)
    monkeypatch.setattr(run_waiter, "SETTLE_QUIET_S", 0.0)
    monkeypatch.setattr(live_runs, "RELIST_S", 0.0)
    monkeypatch.setattr(live_runs, "RELIST_COSTS", 1e-9)
    monkeypatch.setattr(log_file, "SOONEST_POLL_S", 1e-5)
    monkeypatch.setattr(log_file, "POLL_SHARE", 0.0)


def recent(folder, steps=20, **options):
    """A run whose last step was just now."""
    return logs.write_run(folder, 2, steps, began=time.time() - steps, **options)


def fail(folder, message="'label'"):
    error = {"type": "KeyError", "message": message, "traceback": f"KeyError: {message}"}
    logs.append(folder / "rank1.jsonl", logs.record("end", time.time(), status="failed", error=error))
    logs.append(folder / "rank0.jsonl", logs.record("end", time.time(), status="stopped"))


def age(path, seconds):
    for file in path.iterdir() if path.is_dir() else [path]:
        os.utime(file, (time.time() - seconds,) * 2)


def file_clock():
    """The time that the kernel would stamp on a file now, which lags `time.time()` by up to a tick."""
    with tempfile.TemporaryFile() as file:
        return os.fstat(file.fileno()).st_mtime


def outcome(path, *changes, **query):
    """The state in which a wait ends. Each change is made after three looks that ended nothing."""
    waiting, changes = run_waiter.RunWaiter(Query((path,), **query)), list(changes)
    began = time.time()
    wait_until(lambda: file_clock() > began)
    for look in range(1, 3 * len(changes) + 4):
        if (run := waiting.poll()) and waiting.is_over(run, out_of_time=False):
            assert not changes, f"ended too soon: {run.state}"
            return run.state
        if look % 3 == 0 and changes:
            changes.pop(0)()
    return None


def add(path, text):
    with path.open("a") as file:
        file.write(text)


def test_each_ending_has_its_exit_code(dmon, tmp_path):
    recent(tmp_path / "good")
    recent(tmp_path / "stopped", end="stopped")
    recent(tmp_path / "diverged", 60, end=None, change=lambda _, step: step > 20 and {"loss": math.nan})
    for name in ("alive", "crashed"):
        recent(tmp_path / name, end=None)
    fail(tmp_path / "crashed")
    last = logs.write_run(tmp_path / "hung", 2, 20, began=time.time() - 100, end=None)
    for rank, (count, place) in enumerate([(21, "all_reduce"), (20, "load_shard")]):
        beat = {"step": 20, "collectives": count, "stack": f'  File "data.py", line 88, in {place}'}
        beats = [logs.record("beat", last + later, **beat) for later in range(5, 81, 5)]
        logs.append(tmp_path / f"hung/rank{rank}.jsonl", *beats)

    assert dmon("wait", "good")[:2] == (0, "good: Finished at step 20.\n")
    assert [dmon("wait", name).code for name in ("stopped", "diverged")] == [1, 1]
    crashed, hung = dmon("wait", "crashed"), dmon("wait", "hung")
    assert crashed.code == 1 and "KeyError" in crashed.out
    assert hung.code == 3 and "rank 1" in hung.out
    for name in ("alive", "missing"):
        assert dmon("wait", name, "--timeout", 0.1, "--hang-after", 9000).code == 4
    assert refused(dmon("wait", "."), "several runs", "--run NAME")
    assert dmon("wait", ".", "--run", "good").code == 0


def test_a_log_that_can_never_be_read_is_refused(dmon, tmp_path):
    logs.append(tmp_path / "newer/rank0.jsonl", {**logs.start(0, 1), "v": 2})
    assert refused(dmon("wait", "newer", "--timeout", 20), "log format 2")


def test_it_waits_for_a_run_that_has_not_begun(dmon, tmp_path):
    folder = tmp_path / "logs"
    assert outcome(folder, folder.mkdir, lambda: recent(folder / "run")) == "finished"


def test_a_crash_with_a_restart_left_is_not_the_end(dmon, tmp_path):
    launch = logs.record("launch", time.time() - 30, v=1, host="node01", pid=1, max_restarts=1)
    logs.append(tmp_path / "node-node01.jsonl", launch)
    recent(tmp_path, end=None)
    fail(tmp_path)

    def restart():
        logs.append(tmp_path / "node-node01.jsonl", logs.record("restart", time.time(), attempt=1))
        logs.write_run(tmp_path, 2, 25, first=21, began=time.time(), step_s=0.001, end=None)

    assert outcome(tmp_path, restart, lambda: fail(tmp_path)) == "failed"


def test_a_plain_logs_silence_counts_only_when_long_or_asked_for(dmon, tmp_path):
    (tmp_path / "job.log").write_text(steps_text(1, 9))
    age(tmp_path / "job.log", 600)
    assert dmon("wait", "job.log", "--timeout", 0.1).code == 4
    assert dmon("wait", "job.log", "--hang-after", 300).code == 3
    age(tmp_path / "job.log", 2000)
    assert dmon("wait", "job.log")[:2] == (3, "job.log: No output for 33 min. The log gives no reason.\n")


def timed_steps(first, last):
    return "".join(f"2026-01-01 10:{n:02}:00 step {n}/9 loss 2.{n}\n" for n in range(first, last + 1))


def test_a_caught_traceback_is_no_failure_while_the_next_step_is_due(dmon, tmp_path):
    log = tmp_path / "job.log"
    log.write_text(timed_steps(1, 5) + TRACEBACK)
    age(log, 100)
    assert outcome(log, lambda: add(log, timed_steps(6, 9))) == "finished"


def test_a_traceback_is_a_failure_once_the_step_is_overdue_or_a_launcher_confirms_it(dmon, tmp_path):
    log = tmp_path / "job.log"
    log.write_text(timed_steps(1, 5) + TRACEBACK)
    assert (
        outcome(log, lambda: add(log, "srun: error: node01: task 0: Exited with exit code 1\n")) == "failed"
    )
    log.write_text(timed_steps(1, 5) + TRACEBACK)
    age(log, 200)
    assert outcome(log) == "failed"


def test_inside_a_job_it_takes_that_jobs_run_and_no_other(dmon, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    recent(tmp_path / "logs/other", end="stopped", job_id="6")
    (tmp_path / "logs/old.log").write_text(steps_text(1, 100))
    age(tmp_path / "logs/old.log", 600)
    assert "Waiting for the run of job 7" in dmon("wait", "--timeout", 0.1).err
    assert dmon("wait", "logs", "--job", 6).code == 1
    assert outcome(tmp_path / "logs", lambda: recent(tmp_path / "logs/own", job_id="7")) == "finished"


def test_an_arrays_task_takes_its_own_output_file(dmon, tmp_path, monkeypatch):
    for name, value in {"JOB": "15", "ARRAY_JOB": "12", "ARRAY_TASK": "3"}.items():
        monkeypatch.setenv(f"SLURM_{name}_ID", value)
    (tmp_path / "slurm-12_2.out").write_text(steps_text(1, 5) + REQUEUED)
    (tmp_path / "slurm-12_3.out").write_text(steps_text(1, 100))
    assert dmon("wait", ".", "--timeout", 20).code == 0


def test_the_next_job_under_the_same_name_is_not_judged_by_the_last_ones_end(dmon, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    recent(tmp_path, end="stopped", job_id="6")
    age(tmp_path, 1)

    def launch():
        record = logs.record("launch", time.time(), v=1, host="node01", pid=1, job_id="7")
        logs.append(tmp_path / "node-node01.jsonl", record)

    def train():
        logs.write_run(tmp_path, 2, 25, first=21, began=time.time(), step_s=0.001, job_id="7")

    assert outcome(tmp_path, launch, train) == "finished"


def test_a_requeued_job_is_not_judged_by_its_last_attempt(dmon, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    log = tmp_path / "slurm-7.out"
    log.write_text(steps_text(1, 50) + REQUEUED)
    age(log, 100)
    assert outcome(log, lambda: add(log, "Hello\n"), lambda: add(log, steps_text(41, 100))) == "finished"


def test_its_own_lines_in_the_jobs_output_change_nothing(dmon, tmp_path):
    log = tmp_path / "slurm-7.out"
    losses = [9.0 if step == 80 else math.nan if step == 90 else 2 + step % 3 / 100 for step in range(1, 96)]
    log.write_text("".join(f"step {step}/100 loss {loss}\n" for step, loss in enumerate(losses, 1)))
    before, said = logs.report(logs.observe(log)), dmon("wait", log, "--timeout", 0.1)
    assert said.out.count("\n") == len(before["alerts"]) == 2
    add(log, said.out + said.err)
    assert logs.report(logs.observe(log)) | {"quiet_s": 0} == before | {"quiet_s": 0}


def test_it_ends_with_its_standard_input():
    assert installed("wait", "-", stdin=steps_text(1, 100).rstrip()).code == 0
    assert installed("wait", "-", stdin=steps_text(1, 9) + TRACEBACK).code == 1
    assert installed("wait", "-", stdin=steps_text(1, 9)).code == 3


def test_a_closed_output_does_not_turn_a_failure_into_success(tmp_path):
    recent(tmp_path, end="stopped")
    with running(DMON, "wait", tmp_path, stdout=subprocess.PIPE) as waiting:
        waiting.stdout.close()
        assert waiting.wait() == 1


def test_on_alert_gets_each_alert_once_and_as_data(dmon, tmp_path):
    text = "$(: > hacked) `: > hacked`; \"'"
    recent(
        tmp_path / "run", end=None, change=lambda rank, step: (rank, step) == (1, 9) and {"loss": math.nan}
    )
    fail(tmp_path / "run", text)
    command = 'read -r line; printf "%s\\n" "$line" "$DMON_ALERT_RANK $DMON_ALERT_TEXT" >> "$DMON_ALERT_KIND"'
    assert dmon("wait", "run", "--on-alert", command).code == 1
    for kind, step in (("nan_loss", 9), ("exception", 20)):
        line, variables = (tmp_path / kind).read_text().splitlines()
        alert = json.loads(line)
        assert [alert[name] for name in ("run", "rank", "host", "step")] == ["run", 1, "node01", step]
        assert variables == f"1 {alert['text']}"
    assert text in alert["message"] and not (tmp_path / "hacked").exists()


@pytest.mark.parametrize(
    ("command", "said"),
    [("exit 7", "code 7"), ("no-such-program", "code 127"), ("/bin/sleep 999", "was ended")],
)
def test_a_command_that_fails_or_hangs_changes_nothing(dmon, tmp_path, monkeypatch, command, said):
    monkeypatch.setattr(on_alert, "COMMAND_LIMIT_S", 0.1 if said == "was ended" else 600)
    monkeypatch.setattr(on_alert, "CLOSE_WAIT_S", 600)
    recent(tmp_path / "run", change=lambda _, step: step == 9 and {"loss": math.nan})
    done = dmon("wait", "run", "--on-alert", command)
    assert done.code == 0 and said in done.err


def test_a_command_that_outlasts_the_wait_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(on_alert, "CLOSE_WAIT_S", 0)
    monkeypatch.chdir(tmp_path)
    warnings = []
    command = on_alert.AlertCommand("read -r line; : > began; exec sleep 999", warnings.append)
    command.run({})
    wait_until((tmp_path / "began").exists)
    command.close()
    assert warnings == ["--on-alert did not finish, and was ended."]


def test_on_alert_gets_the_failure_first_and_few_of_the_alerts_that_have_ended(dmon, tmp_path):
    recent(tmp_path / "run", 500, end=None, change=lambda _, step: step % 10 == 5 and {"loss": math.nan})
    fail(tmp_path / "run")
    done = dmon("wait", "run", "--on-alert", 'echo "$DMON_ALERT_KIND $DMON_ALERT_STEP" >> told')
    first, *others = (tmp_path / "told").read_text().splitlines()
    assert (first, sorted(others)) == ("exception 500", ["nan_loss 475", "nan_loss 485", "nan_loss 495"])
    assert len(done.out.splitlines()) == 51


def test_the_failure_does_not_wait_behind_slow_commands_on_a_bounded_number_of_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(on_alert, "CLOSE_WAIT_S", 0)
    monkeypatch.chdir(tmp_path)
    warnings, threads = [], threading.active_count()
    command = on_alert.AlertCommand(': > "$DMON_ALERT_KIND"; exec sleep "$DMON_ALERT_STEP"', warnings.append)
    for number in range(100):
        command.run({"kind": f"slow{number}", "step": 999})
    wait_until(lambda: len(list(tmp_path.glob("slow*"))) == on_alert.MOST_AT_ONCE)
    assert threading.active_count() <= threads + on_alert.MOST_AT_ONCE
    command.run_now({"kind": "failure", "step": 0})
    assert (tmp_path / "failure").exists()
    command.close()
    assert warnings[-1] == "--on-alert was too slow, and was not run for 96 alerts."


def test_a_full_log_disk_is_told_once_and_does_not_end_the_wait(dmon, tmp_path, monkeypatch):
    logs.write_run(tmp_path / "run", 2, 20, began=time.time() - 320, end=None)
    age(tmp_path / "run", 300)
    monkeypatch.setattr(silence, "FULL_DISK_BYTES", math.inf)
    done = dmon("wait", "run", "--timeout", 0.3, "--on-alert", 'echo "$DMON_ALERT_KIND" >> told')
    assert (done.code, done.out.count("disk is full")) == (4, 1)
    assert (tmp_path / "told").read_text() == "disk_full\n"


def test_a_plain_log_that_diverged_and_fell_silent_has_failed(dmon, tmp_path):
    (tmp_path / "job.log").write_text(
        "".join(f"step {n} loss {'nan' if n > 5 else 2.5}\n" for n in range(1, 12))
    )
    age(tmp_path / "job.log", 600)
    assert dmon("wait", "job.log", "--timeout", 20).code == 1


@pytest.mark.parametrize(("last_words", "state"), [("", "finished"), (UNCAUGHT, "failed")])
def test_a_finished_plain_log_is_watched_while_its_writer_lives(tmp_path, monkeypatch, last_words, state):
    monkeypatch.setattr(run_waiter, "SETTLE_LONGEST_S", 0.0)
    (tmp_path / "job.log").write_text("".join(f"step {n}/9 loss 2.{n}\n" for n in range(1, 10)))
    with (tmp_path / "job.log").open("a") as log:
        writer = subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=log, text=True)
    assert outcome(tmp_path / "job.log", lambda: writer.communicate(last_words)) == state


def test_a_clock_that_is_hours_behind_is_no_silence_while_the_log_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(run_waiter, "SETTLE_QUIET_S", 300.0)
    last = logs.write_run(tmp_path, 1, 20, began=time.time() - 7200, end=None)
    end = logs.record("end", last + 1, status="finished")
    assert outcome(tmp_path, lambda: logs.append(tmp_path / "rank0.jsonl", end)) == "finished"


@pytest.mark.parametrize(("error", "state"), [(TRACEBACK, None), (LOGGED, None), (UNCAUGHT, "failed")])
def test_other_output_keeps_the_wait_going_only_after_an_error_that_was_caught(
    tmp_path, monkeypatch, error, state
):
    monkeypatch.setattr(run_waiter, "SETTLE_LONGEST_S", 0.0)
    log = tmp_path / "job.log"
    log.write_text(steps_text(1, 5) + error + "scoring the held-out set\n")
    assert outcome(log) == state
    age(log, 100)
    assert outcome(log) == "failed"
