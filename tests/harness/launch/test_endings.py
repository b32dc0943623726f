"""Crashes, signals and hangs: every rank ends, nothing is left behind, and the log says how."""

import signal
import sys

import psutil
import pytest

from harness.launch.shutdown import KILL_AFTER_S
from tests.harness.jobs import HARNESS, PRIVATE, run, started, wait_until, write_script
from tests.slurm import need_namespaces

# Argument N lists the faults that ranks 1, 2, ... run into in attempt N, after three steps.
FAULTY = """
    import ctypes, os, signal, subprocess, sys, time, torch
    import torch.distributed as dist
    rank = int(os.environ["RANK"])
    faults = sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
    fault = ["healthy", *faults.split(",")][rank]
    def raises(): raise ValueError("bad shard")
    def segfaults(): ctypes.string_at(0)
    def is_killed(): os.kill(os.getpid(), signal.SIGKILL)
    def sleeps(): time.sleep(999)
    def spins():
        while True: time.sleep(0.001)
    def holds_gil():
        while True: ctypes.PyDLL(None).sleep(999)
    def is_stopped(): os.kill(os.getpid(), signal.SIGSTOP)
    def extra_barrier(): dist.barrier()
    def healthy(): pass
    print("child", subprocess.Popen(["sleep", "1" if faults == "healthy" else "999"]).pid)
    os.write(2, b"from C on rank %d\\n" % rank)
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        if step == 3:
            globals()[fault]()
        model(torch.randn(4, 2)).pow(2).mean().backward()
        optimizer.step()
    dist.destroy_process_group()
"""
ENDLESS = """
    import signal, subprocess, sys, time
    if "handles" in sys.argv:
        signal.signal(signal.SIGUSR1, lambda *_: print("heard USR1"))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("heard TERM")))
    if "deaf" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("child", subprocess.Popen(["sleep", "1" if "orphan" in sys.argv else "999"]).pid)
    while True:
        time.sleep(0.1)
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_nothing_is_left(job, ranks=(0, 1)):
    for rank in ranks:
        pids = [start["pid"] for start in job.records(rank, "start")]
        pids += [int(line.split()[1]) for line in job.out(rank).splitlines() if line.startswith("child")]
        wait_until(lambda pids=pids: all(map(is_gone, pids)))


def in_attempt(job, rank, attempt, event):
    records = job.records(rank)
    starts = [n for n, record in enumerate(records) if record["event"] == "start"] + [len(records)]
    return [record for record in records[starts[attempt] : starts[attempt + 1]] if record["event"] == event]


def of_launcher(job, event, rank, attempt):
    return [r for r in job.node_records(event) if (r["rank"], r["attempt"]) == (rank, attempt)]


def is_running(job):
    return all((out := job.run_dir / f"rank{n}.out").exists() and "child" in out.read_text() for n in (0, 1))


@pytest.mark.slow
def test_each_kind_of_crash_is_logged_and_restarted_in_the_same_folder(tmp_path):
    faults = ["raises", "segfaults", "is_killed", "healthy"]
    job = run(tmp_path, "--nproc", 2, "--max-restarts", 3, write_script(tmp_path, FAULTY), *faults)

    exits = [of_launcher(job, "exit", 1, attempt)[0] for attempt in range(4)]
    assert [r.get("signal", r.get("exit_code")) for r in exits[1:]] == ["SIGSEGV", "SIGKILL", 0]
    assert not any(record["by_launcher"] for record in exits)
    error = in_attempt(job, 1, 0, "end")[0]["error"]
    assert (error["type"], error["message"]) == ("ValueError", "bad shard")
    assert "harness/worker.py" not in error["traceback"]
    assert "in segfaults" in job.out(1)
    assert "ValueError: bad shard" in job.output
    assert in_attempt(job, 0, 3, "end")[0]["status"] == "finished"
    assert job.out(1).count("from C on rank 1") == job.output.count("from C on rank 0") == 4
    assert_nothing_is_left(job)


def test_a_crash_ends_a_rank_that_would_never_notice(tmp_path):
    source = "import os, sys, time\nif os.environ['RANK'] == '1': sys.exit(3)\ntime.sleep(999)"
    job = run(tmp_path, "--nproc", 2, write_script(tmp_path, source), check=False)
    assert job.code == 3
    assert {r["rank"]: r["by_launcher"] for r in job.node_records("exit")} == {0: True, 1: False}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_every_rank_and_its_children_without_a_restart(tmp_path, number):
    with started(tmp_path, "--nproc", 2, "--max-restarts", 1, write_script(tmp_path, ENDLESS)) as job:
        job.until(lambda: job.records(1) and is_running(job))
        listening = [
            link.laddr.ip
            for process in (psutil.Process(job.process.pid), *psutil.Process(job.process.pid).children())
            for link in process.net_connections()
            if link.status == psutil.CONN_LISTEN
        ]
        job.process.send_signal(number)
        assert job.wait().code == 128 + number
    assert set(listening) == {"127.0.0.1"}
    for rank in (0, 1):
        assert [(r["status"], r["signal"]) for r in job.records(rank, "end")] == [("stopped", number.name)]
    assert_nothing_is_left(job)


def test_a_scripts_own_handlers_run(tmp_path):
    with started(tmp_path, "--nproc", 2, write_script(tmp_path, ENDLESS), "handles") as job:
        job.until(lambda: job.records(1) and is_running(job))
        job.process.send_signal(signal.SIGUSR1)
        job.until(lambda: "heard USR1" in job.out(0) and "heard USR1" in job.out(1))
        job.process.terminate()
        assert job.wait().code == 0
    assert "heard TERM" in job.out(1)
    assert job.records(1, "end")[0]["status"] == "stopped"


@pytest.mark.slow
def test_a_rank_that_ignores_sigterm_is_killed_after_the_grace(tmp_path):
    with started(tmp_path, "--nproc", 2, "--grace", 1, write_script(tmp_path, ENDLESS), "deaf") as job:
        job.until(lambda: job.records(1) and is_running(job))
        job.process.terminate()
        assert job.wait().code == 128 + signal.SIGKILL
    assert [(r["signal"], r["by_launcher"]) for r in job.node_records("exit")] == [("SIGKILL", True)] * 2


@pytest.mark.slow
def test_ranks_do_not_outlive_a_killed_launcher(tmp_path):
    with started(tmp_path, "--nproc", 2, write_script(tmp_path, ENDLESS), "orphan") as job:
        job.until(lambda: job.records(1) and is_running(job))
        job.process.kill()
    assert_nothing_is_left(job)


@pytest.mark.slow
def test_the_five_hangs_differ_in_the_records(tmp_path):
    faults = "sleeps,spins,extra_barrier,holds_gil,is_stopped"
    with started(tmp_path, "--nproc", 6, write_script(tmp_path, FAULTY), faults) as job:

        def stuck(rank):
            beats = [beat for beat in job.records(rank, "beat") if beat["step"] == 3]
            return [beat for beat in beats if "stack" in beat and not beat["moving"]]

        def stall(rank):
            return (of_launcher(job, "stall", rank, 0) or [{}])[-1]

        job.until(lambda: all(map(stuck, range(4))))
        job.until(lambda: "in holds_gil" in stall(4).get("stack", "") and stall(5).get("state") == "stopped")
        waiting, *culprits = (stuck(rank)[-1] for rank in range(4))
        # Ctrl-C again and again, as a person would.
        wait_until(lambda: job.process.send_signal(signal.SIGINT) or job.process.poll() is not None)

    assert [beat["stack"].split()[-1] for beat in culprits[:2]] == ["sleeps", "spins"]
    assert "in extra_barrier" in culprits[2]["stack"]
    assert [waiting["collectives"] - beat["collectives"] for beat in culprits] == [1, 1, 0]
    assert culprits[0]["stack"].startswith(f'  File "{tmp_path}/train.py", line 25, in <module>\n')
    assert not stuck(4) + stuck(5)
    assert_nothing_is_left(job, range(6))


@pytest.mark.slow
def test_hang_timeout_logs_the_stacks_and_restarts(tmp_path):
    script = write_script(tmp_path, FAULTY)
    job = run(
        tmp_path, "--nproc", 2, "--hang-timeout", 6, "--max-restarts", 1, script, "holds_gil", "healthy"
    )
    assert job.node_records("abort")[0]["exit_code"] == 124
    assert "in holds_gil" in of_launcher(job, "hang", 1, 0)[0]["stack"]
    assert "in holds_gil" in job.out(1)
    assert "in backward" in job.out(0)


@pytest.mark.slow
def test_start_up_and_long_work_on_rank_0_alone_are_no_hang(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time, torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        def for_long(work):
            end = time.monotonic() + 6.5
            while time.monotonic() < end:
                work()
                time.sleep(0.05)
        def slow_backend(graph, inputs):
            for_long(lambda: None)
            return graph
        for_long(lambda: None)
        model(torch.randn(4, 2)).sum().backward()
        optimizer.step()
        if os.environ["RANK"] == "0":
            with torch.no_grad():
                for_long(lambda: model(torch.randn(4, 2)))
            class Slow:
                def __init__(self): self.file = open("big", "wb", buffering=0)
                def flush(self): pass
                def write(self, data):
                    time.sleep(0.03)
                    return self.file.write(data)
            torch.save([torch.ones(9) for _ in range(60)], Slow())
            torch.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1))
        torch.distributed.barrier()
        """,
    )
    job = run(tmp_path, "--nproc", 2, "--hang-timeout", 4, script)
    assert any(beat["phase"] == "compile" and beat["moving"] for beat in job.records(0, "beat"))
    assert job.records(0, "beat")[-1]["out_bytes"] <= len(job.out(0).encode())


def test_a_duplicate_signal_during_pythons_exit_does_not_change_the_exit_code(tmp_path):
    """Slurm signals a rank, and its launcher forwards the same signal a moment later."""
    source = """
        import os, signal, sys
        class SignalsLate:
            def __del__(self, kill=os.kill, pid=os.getpid(), number=signal.SIGUSR1): kill(pid, number)
        sys.late = SignalsLate()
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(75))
        signal.raise_signal(signal.SIGUSR1)
    """
    assert run(tmp_path, write_script(tmp_path, source), check=False).code == 75


@pytest.mark.slow
@pytest.mark.parametrize("launchers", [1, 2])
def test_rank_0_goes_on_alone_after_the_others_have_exited_with_0(tmp_path, launchers):
    source = f"""
        import glob, os, time
        if os.environ["RANK"] == "0":
            while not any('"exit"' in open(path).read() for path in glob.glob("logs/*/node-*")):
                time.sleep(0.1)
            time.sleep({KILL_AFTER_S + 1})
            print("the last line")
    """
    need_namespaces()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port=29500"]
    command = [*HARNESS, "--nproc", 2] if launchers == 1 else [*PRIVATE, *torchrun, "-m", "harness"]
    job = run(tmp_path, write_script(tmp_path, source), command=command)
    assert "the last line" in job.output
    assert [(r["exit_code"], r["by_launcher"]) for r in job.node_records("exit")] == [(0, False)] * 2
