"""A signal reaches the script as it would under plain Python, and a killed launcher leaves nothing behind."""

import json
import os
import signal
import sys

import pexpect
import psutil
import pytest

from tests.commands import installed
from tests.harness.jobs import (
    HARNESS,
    TIMEOUT_S,
    Job,
    environment,
    run,
    started,
    wait_until,
    write_script,
)
from tests.harness.launch.test_endings import is_gone
from tests.slurm import slurm  # noqa: F401

NAMES = ["USR1", "USR2", "HUP", "QUIT", "ALRM", "XCPU", "URG", "ABRT", "WINCH", "CONT", "TSTP", "RTMIN"]
NUMBERS = [int(signal.Signals[f"SIG{name}"]) for name in NAMES] + [signal.SIGRTMIN + 3]
# Notes each signal in its arguments, and exits after SIGPWR. A file "crash" makes it fail.
LISTENER = """
    import os, signal, sys, time
    def note(number, frame):
        with open(f"heard{os.getenv('RANK', 0)}", "a") as file:
            file.write(f"{number} ")
    for number in sys.argv[1:]:
        signal.signal(int(number), note)
    signal.signal(signal.SIGPWR, lambda *_: sys.exit())
    note("", None)
    while not os.path.exists("crash"):
        time.sleep(0.02)
    sys.exit(3)
"""
# Starts a child of each kind, and writes all their pids to a file.
PARENT = """
    import json, os, signal, subprocess, sys, time, torch
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(int(sys.argv[1])))
    class Pids(torch.utils.data.Dataset):
        def __len__(self): return 99
        def __getitem__(self, index): return os.getpid()
    batches = iter(torch.utils.data.DataLoader(Pids(), batch_size=None, num_workers=1))
    pids = {"rank": os.getpid(), "worker": next(batches), "child": subprocess.Popen(["sleep", "999"]).pid}
    def orphan(*command, **options):
        return int(subprocess.Popen([*command, "-c", "sleep 999 & echo $!; " + options.pop("then", "")],
            stdout=subprocess.PIPE, **options).stdout.readline())
    pids["orphan in a group of its own"] = orphan("bash", "-m")
    pids["grandchild in another session"] = orphan("sh", then="wait", start_new_session=True, env={})
    with open("pids.tmp", "w") as file:
        json.dump(pids, file)
    os.rename("pids.tmp", "pids")
    time.sleep(999)
"""


def heard(folder, rank=0):
    file = folder / f"heard{rank}"
    return [int(word) for word in file.read_text().split()] if file.exists() else None


def send_each(folder, numbers, send, ranks=(0,)):
    """One after the other. By the time the script has ended, any second delivery has been noted too."""
    wait_until(lambda: all(heard(folder, rank) is not None for rank in ranks))
    for count, number in enumerate(numbers, 1):
        send(number)
        wait_until(lambda count=count: all(len(heard(folder, rank)) >= count for rank in ranks))


def everyone(job):
    launcher = psutil.Process(job.process.pid)
    return [launcher, *launcher.children(recursive=True)]


def reaper_of(job, pids):
    (reaper,) = (each for each in psutil.Process(job.process.pid).children() if each.pid != pids["rank"])
    return reaper


@pytest.mark.parametrize("to", ["the launcher", "every process"])
def test_each_signal_runs_the_scripts_handler_once(tmp_path, to):
    numbers = [*NUMBERS, signal.SIGUSR2, signal.SIGUSR2]
    with started(tmp_path, "--nproc", 1, write_script(tmp_path, LISTENER), *NUMBERS) as job:

        def send(number):
            for process in everyone(job)[: 1 if to == "the launcher" else None]:
                process.send_signal(number)

        send_each(tmp_path, numbers, send)
        job.process.send_signal(signal.SIGPWR)
        assert job.wait().code == 0
    assert heard(tmp_path) == numbers
    assert job.records(0, "end")[0]["status"] == "finished"


@pytest.mark.slow
def test_each_signal_from_slurm_runs_each_ranks_handler_once(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, LISTENER)
    numbers = [n for n in NUMBERS if n != signal.SIGWINCH] + [signal.SIGUSR2, signal.SIGUSR2, signal.SIGINT]
    command = f"srun python -m harness --nproc 2 train.py {' '.join(str(int(n)) for n in numbers)}"
    job_id = slurm.submit(tmp_path, command)
    send_each(tmp_path, numbers, lambda number: slurm.run("scancel", f"--signal={number:d}", job_id), (0, 1))
    job = Job(tmp_path)
    os.kill(job.node_records("launch")[0]["pid"], signal.SIGPWR)
    assert slurm.wait(job_id) == "COMPLETED"
    assert heard(tmp_path, 0) == heard(tmp_path, 1) == numbers


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGXCPU, signal.SIGRTMIN + 3])
def test_a_signal_without_a_handler_ends_the_job_and_is_no_failure_to_restart(tmp_path, number):
    with started(tmp_path, "--nproc", 1, "--max-restarts", 1, write_script(tmp_path, LISTENER)) as job:
        job.until(lambda: heard(tmp_path) == [])
        job.process.send_signal(number)
        assert job.wait().code == 128 + number
    assert len(job.node_records("exit")) == 1
    assert json.loads(installed("status", tmp_path / "logs", "--json").out)["runs"][0]["state"] == "stopped"


def test_a_signal_that_changes_nothing_does_not_pass_for_the_cause_of_a_later_failure(tmp_path):
    nohup = ["sh", "-c", 'trap "" HUP USR1 USR2; exec "$@"', "sh", *HARNESS]
    script = write_script(tmp_path, LISTENER)
    with started(tmp_path, "--max-restarts", 1, script, int(signal.SIGCONT), command=nohup) as job:
        job.until(lambda: heard(tmp_path) == [])
        for name in ("HUP", "USR1", "USR2", "URG", "WINCH"):
            job.process.send_signal(signal.Signals[f"SIG{name}"])
        send_each(tmp_path, [signal.SIGCONT] * 2, job.process.send_signal)
        (tmp_path / "crash").touch()
        assert job.wait().code == 3
    assert (len(job.node_records("exit")), job.node_records("signal")) == (2, [])


@pytest.mark.slow
def test_a_stack_request_runs_no_handler_of_the_scripts_and_spares_one_that_calls_exec(tmp_path):
    source = """
        import ctypes, os, pathlib, signal
        signal.signal(signal.SIGURG, lambda *_: print("told to save"))
        def until_stalls(n):
            return f'until [ $(cat logs/*/node-* | grep -c \\'"stall"\\') -ge {n} ]; do sleep 1; done'
        ctypes.PyDLL(None).system(until_stalls(1).encode())
        os.execlp("sh", "sh", "-c", until_stalls(2))
    """
    job = run(tmp_path, "--nproc", 1, write_script(tmp_path, source))
    assert "train.py" in job.node_records("stall")[0]["stack"]
    assert "told to save" not in job.output


def test_ctrl_z_stops_the_ranks_and_fg_continues_them(tmp_path):
    write_script(tmp_path, LISTENER)
    shell = pexpect.spawn("sh", ["-i"], TIMEOUT_S, cwd=tmp_path, env=environment())
    try:
        shell.sendline(f"{sys.executable} -m harness train.py {signal.SIGCONT:d}")
        wait_until(lambda: heard(tmp_path) == [] and Job(tmp_path).records(0, "start"))
        rank = psutil.Process(Job(tmp_path).records(0, "start")[0]["pid"])
        shell.sendcontrol("z")
        shell.expect("Stopped")
        wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
        shell.sendline("fg; echo code $?")
        wait_until(lambda: heard(tmp_path))
        rank.parent().send_signal(signal.SIGPWR)
        shell.expect("code 0")
    finally:
        shell.close(force=True)
    assert heard(tmp_path) == [signal.SIGCONT]


@pytest.mark.parametrize("how", ["SIGKILL", "SIGKILL to its group", "SIGTERM", "a rank fails"])
def test_a_killed_launcher_leaves_no_process_behind(tmp_path, how):
    with started(tmp_path, "--nproc", 1, write_script(tmp_path, PARENT), 1) as job:
        job.until((tmp_path / "pids").exists)
        pids = [*json.loads((tmp_path / "pids").read_text()).values(), *(each.pid for each in everyone(job))]
        number = signal.SIGUSR1 if how == "a rank fails" else signal.Signals[how.split()[0]]
        (os.killpg if "group" in how else os.kill)(job.process.pid, number)
        job.wait()
    wait_until(lambda: all(map(is_gone, pids)))


def test_the_ranks_groups_end_even_if_the_reaper_is_killed_with_the_launcher(tmp_path):
    with started(tmp_path, "--nproc", 1, write_script(tmp_path, PARENT)) as job:
        job.until((tmp_path / "pids").exists)
        pids, family = json.loads((tmp_path / "pids").read_text()), everyone(job)
        reaper_of(job, pids).kill()
        job.process.kill()
    wait_until(lambda: all(is_gone(pids[name]) for name in ("rank", "worker", "child")))
    for pid in {*pids.values(), *(each.pid for each in family)}:
        if not is_gone(pid):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("code", [0, 75])
def test_a_script_that_has_finished_or_saved_keeps_what_it_has_detached(tmp_path, code):
    with started(tmp_path, "--nproc", 1, write_script(tmp_path, PARENT), code) as job:
        job.until((tmp_path / "pids").exists)
        pids = json.loads((tmp_path / "pids").read_text())
        reaper = reaper_of(job, pids)
        job.process.send_signal(signal.SIGUSR1)
        assert job.wait().code == code
    left = {name for name, pid in pids.items() if not is_gone(pid)}
    for name in left:
        os.kill(pids[name], signal.SIGKILL)
    assert is_gone(reaper.pid)
    assert "grandchild in another session" in left
