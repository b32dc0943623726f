"""Real ranks on this host. They are forked and set their variables later, so /proc/PID/environ lacks them."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.commands import dmon, installed, refused, running  # noqa: F401
from tests.dmon.stacks.hangs import FAULTS, SCRIPT, arrived, functions, ranks_in, settled, stacks_of
from tests.harness.jobs import environment, wait_until
from tests.screens import DMON, Terminal

SLEEPER = "import time\ndef nap():\n    print('step 1 loss 2.0', flush=True)\n    time.sleep(600)\nnap()"


@contextmanager
def hanging(train, fault, ranks=2, culprit=1, plain=True, source=SCRIPT):
    with train.started(source, ranks=ranks, plain=plain, env={"FAULT": fault, "CULPRIT": culprit}) as run:
        run.until(lambda: arrived(run.folder, ranks))
        below = [child for pid in run.pids for child in psutil.Process(pid).children()]
        try:
            yield run
        finally:
            for child in below:
                child.kill()


@contextmanager
def sleeping(folder):
    """One process without torch that writes train.log."""
    log = folder / "train.log"
    with log.open("w") as file, running(sys.executable, "-c", SLEEPER, stdout=file) as process:
        wait_until(log.read_text)
        yield process


@pytest.mark.parametrize(("fault", "culprit"), list(zip(FAULTS, (1, 0, 1, 0, 1), strict=True)))
def test_of_two_ranks_the_one_at_fault_is_named_with_its_line(train, fault, culprit):
    with hanging(train, fault, culprit=culprit) as run:
        report = settled("--pid", run.warm.pid)
        states = [psutil.Process(pid).status() for pid in run.pids]
    assert report["suspect"]["rank"] == culprit and ranks_in(report) == [[culprit], [1 - culprit]], report
    assert FAULTS[fault] in functions(report["groups"][0]) and f"in {FAULTS[fault]} (" in report["message"]
    assert [state == "stopped" for state in states] == [False, fault == "stop"]


@pytest.mark.parametrize("fault", ["none", "slow", "work", "all"])
def test_nobody_is_named_where_ranks_move_or_all_stand_at_one_line(train, fault):
    """The slow rank is in its sleep at nearly every look, and the other in its all-reduce."""
    with hanging(train, fault) as run:
        report = stacks_of("--pid", run.warm.pid)
    assert report["suspect"] is None and {rank for same in ranks_in(report) for rank in same} == {0, 1}, (
        report
    )


def test_a_rank_in_disk_wait_is_named_and_does_not_hold_dmon_up(train):
    with hanging(train, "disk") as run:
        wait_until(lambda: psutil.Process(run.pids[1]).status() == psutil.STATUS_DISK_SLEEP)
        # The rank can also wait for a busy disk on its way there.
        settled("--pid", run.warm.pid)
        text = installed("stacks", "--pid", run.warm.pid).out
        os.close(os.open(run.folder / "fifo", os.O_WRONLY))
    assert "is in disk wait in open_dead_file (train.py:" in text.partition("\n")[0], text
    assert "wchan " in text


def test_the_log_of_one_rank_leads_to_all_and_the_text_shows_the_odd_ones_line(train):
    with hanging(train, "sleep", ranks=3) as run:
        settled("--pid", run.warm.pid)
        lines = installed("stacks", run.run_dir / "rank0.out").out.splitlines()
    assert lines[0].startswith("Rank 1 (") and lines[0].endswith("; ranks 0, 2 wait for it.")
    assert lines[2].startswith("rank 1 on ") and f"pid {run.pids[1]}: standing still" in lines[2]
    assert lines[3].startswith("  wait_for_shard (") and lines[4].strip() == "time.sleep(600)"


def test_one_ranks_pid_does_not_make_the_others_count_as_gone(train):
    with hanging(train, "sleep") as run:
        report = settled("--pid", run.pids[0])
    assert (report["suspect"], ranks_in(report)) == (None, [[0]])
    assert report["findings"] == ["No process was found for rank 1."]


def test_under_the_observer_the_logs_stacks_are_read_also_after_the_jobs_death(train):
    with hanging(train, "sleep", plain=False) as run:
        live = run.until(lambda: (r := stacks_of(run.run_dir))["origin"] == "log" and r["suspect"] and r)
    for report in (live, stacks_of(run.run_dir)):
        assert report["origin"] == "log" and report["suspect"]["rank"] == 1 and ranks_in(report) == [[1], [0]]
        assert report["groups"][0]["stack"][0]["function"] == "wait_for_shard"


def test_where_the_observers_log_has_no_stack_the_processes_are_looked_at(train):
    """A call that holds the GIL keeps the heartbeat's thread from running."""
    source = SCRIPT.replace("    count = 0\n", "    __import__('ctypes').PyDLL(None).sleep(600)\n")
    with hanging(train, "busy", plain=False, source=source) as run:
        report = settled(run.run_dir)
    assert report["origin"] == "processes" and report["suspect"]["rank"] == 1, report
    assert report["groups"][0]["stack"][0]["function"] == "spin"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_job_is_never_stopped_or_traced_and_nothing_is_left_when_dmon_is_ended(tmp_path, number):
    with sleeping(tmp_path) as job, running(DMON, "stacks", "--pid", job.pid) as looking:
        watched, own = psutil.Process(job.pid), psutil.Process(looking.pid)
        switches = wait_until(lambda: watched.status() == "sleeping" and watched.num_ctx_switches())
        helpers = wait_until(lambda: len(below := own.children(recursive=True)) > 1 and below)
        looking.send_signal(number)
        wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in helpers))
        # A stop would have woken it.
        assert (watched.status(), watched.num_ctx_switches()) == ("sleeping", switches)


def test_a_py_spy_that_never_returns_is_ended_and_what_was_seen_is_shown(tmp_path):
    def recording():
        with suppress(psutil.Error):
            return [each for each in psutil.Process(looking.pid).children(True) if "record" in each.cmdline()]

    arguments = ("stacks", "--timeout=20", "--pid")
    with sleeping(tmp_path) as job, running(DMON, *arguments, job.pid, stdout=subprocess.PIPE) as looking:
        (py_spy,) = wait_until(recording)
        py_spy.suspend()
        text = looking.communicate()[0]
    assert looking.returncode == 0 and "nap (<string>:4)" in text and "did not get further" not in text
    wait_until(lambda: not py_spy.is_running() or py_spy.status() == "zombie")


def test_py_spy_is_found_without_path_and_a_log_may_be_empty(dmon, tmp_path):  # noqa: F811
    with sleeping(tmp_path) as job:
        (tmp_path / "train.log").write_text("")
        done = dmon("stacks", "train.log")
    assert done.code == 0 and f"process {job.pid} on " in done.out and "rank unknown" in done.out
    assert "  nap (<string>:4)" in done.out


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_where_ptrace_is_forbidden_it_says_so_and_gives_the_state(train):
    """The kernel lets no process trace one that has more capabilities, and keeps its variables from it."""
    without = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    with hanging(train, "stop") as run:
        wait_until(lambda: psutil.Process(run.pids[1]).status() == "stopped")
        report = stacks_of("--pid", run.warm.pid, enter=without)
    assert report["findings"][0].startswith("ptrace is forbidden on ")
    seen = [(each["pid"], each["state"]) for group in report["groups"] for each in group["processes"]]
    assert seen == [(run.pids[1], "stopped"), (run.pids[0], "sleeping")]
    assert report["suspect"]["rank"] is None and report["groups"][0]["stack"] == []


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to start another user's process")
def test_another_users_process_is_refused(dmon):  # noqa: F811
    with running("/bin/sleep", 600, user=65534) as process:
        assert refused(dmon("stacks", "--pid", process.pid), "belongs to another user")


def test_what_leads_to_no_rank_is_refused_in_one_line(dmon, tmp_path):  # noqa: F811
    (tmp_path / "old.log").write_text("step 1 loss 2.0\n")
    assert refused(dmon("stacks", "old.log"), "No Python process of yours writes old.log")
    assert refused(dmon("stacks", "missing.log"), "does not exist")
    assert refused(dmon("stacks", "--pid", 10**12), "has no process")
    assert refused(dmon("stacks", "old.log", "--pid", 1), "Leave out PATH")
    assert refused(dmon("stacks", "--job", 7), "Slurm does not answer")
    assert refused(dmon("stacks", "-"), "Standard input")
    with running("/bin/sleep", 600) as process:
        assert refused(dmon("stacks", "--pid", process.pid), "could be a rank")


def test_wait_prints_the_stacks_before_it_calls_a_plain_job_silent(train, tmp_path):
    hook = f'echo "$DMON_ALERT_KIND $DMON_ALERT_RANK" > {tmp_path}/alert'
    with hanging(train, "sleep") as run:
        settled("--pid", run.warm.pid)
        command = [DMON, "wait", run.run_dir / "rank0.out", "--hang-after=1", "--on-alert", hook]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    first, *_, last = done.stdout.splitlines()
    assert done.returncode == 3 and first.startswith("dmon stacks: Rank 1 (") and "No output for" in last
    assert "is in wait_for_shard (train.py:" in last and (tmp_path / "alert").read_text() == "silent 1\n"


def test_the_screen_offers_the_key_for_a_silent_job_and_answers_keys_while_it_looks(tmp_path):
    with sleeping(tmp_path):
        os.utime(tmp_path / "train.log", (time.time() - 3600,) * 2)
        with Terminal(DMON, tmp_path / "train.log", env=environment()) as terminal:
            terminal.wait_for("Press S")
            terminal.press("S")
            terminal.wait_for("Looking at each rank")
            terminal.press("?")
            terminal.wait_for("ranks' stacks")
            terminal.press(" ")
            terminal.wait_for("nap (<string>:4)")
            terminal.press("q")
            assert terminal.exit_code() == 0
