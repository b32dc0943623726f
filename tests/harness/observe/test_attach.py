"""`harness.attach()` in processes that no harness has started."""

import signal
import sys

import pytest

from tests.harness.jobs import PRIVATE, Job, run, started, write_script
from tests.slurm import need_namespaces

PYTHON = [sys.executable]
# Runs in a process that has imported torch already. `{}` stands for the end of each rank.
SPAWNING = """
import harness
def work(rank, file):
    harness.attach()
    torch.distributed.init_process_group("gloo", f"file://{{file}}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(mlp())
    fit(model, DataLoader(DATA, 8, sampler=torch.utils.data.DistributedSampler(DATA), num_workers=1))
    harness.log(own=rank)
    torch.distributed.barrier()
    {end}
if __name__ == "__main__":
    {parent}
    os.environ["DMON_LOG_DIR"] = "attached/logs"
    torch.multiprocessing.start_processes(work, [Path("store").absolute()], 2, start_method={method!r})
"""


def spawning(train, method="fork", parent="", end="", check=True):
    job = train(SPAWNING.format(method=method, parent=parent, end=end), ranks=1, plain=True, check=check)
    return Job(job.folder / "attached")


@pytest.mark.parametrize(
    ("method", "parent"),
    [
        ("fork", ""),
        ("fork", "harness.attach('attached/logs')"),
        pytest.param("spawn", "", marks=pytest.mark.slow),
    ],
)
def test_the_ranks_that_a_script_starts_land_in_one_run(train, method, parent):
    job = spawning(train, method, parent)
    assert sorted(path.name for path in job.run_dir.glob("*.jsonl")) == ["rank0.jsonl", "rank1.jsonl"]
    for rank in (0, 1):
        assert [(start["rank"], start["world_size"]) for start in job.records(rank, "start")] == [(rank, 2)]
        assert [(step["step"], step["samples"]) for step in job.steps(rank)] == [(n, 8) for n in range(1, 7)]
        assert job.records(rank, "metrics")[0]["metrics"] == {"own": rank}
        assert [(end["status"], end["exit_code"]) for end in job.records(rank, "end")] == [("finished", 0)]


def test_a_spawned_ranks_exception_is_logged_and_its_terminated_peer_is_stopped(train):
    job = spawning(train, end="time.sleep(999) if rank == 0 else {}['label']", check=False)
    (stopped,), (failed,) = job.records(0, "end"), job.records(1, "end")
    assert (failed["status"], failed["error"]["type"]) == ("failed", "KeyError")
    assert (stopped["status"], stopped["signal"]) == ("stopped", "SIGTERM")


def test_a_forked_rank_that_runs_its_exit_handlers_first_still_ends_with_its_code(train):
    """As it does by itself from Python 3.12.4 on."""
    end = "import atexit, multiprocessing.util as util; util._flush_std_streams = atexit._run_exitfuncs"
    (record,) = spawning(train, end=end).records(0, "end")
    assert (record["status"], record["exit_code"]) == ("finished", 0)


def test_the_rank_comes_from_the_environment_and_a_second_call_changes_nothing(train):
    source = "import harness; harness.attach(name='run'); harness.attach(name='other'); fit(mlp(), [(X, Y)])"
    job = train(source, plain=True)
    assert [path.name for path in (job.folder / "logs").iterdir()] == ["run"]
    assert [(start["rank"], start["world_size"]) for start in job.records(1, "start")] == [(1, 2)]
    assert job.column("step", 1) == [1, 2]


def test_under_the_harness_it_does_nothing(train):
    job = train("import harness; harness.attach(name='other'); fit(mlp(), DataLoader(DATA, 8))")
    assert [path.name for path in (job.folder / "logs").iterdir()] == ["run"]
    assert job.column("step") == list(range(1, 7))


def test_it_may_come_after_the_optimizer_and_the_same_name_continues_a_run(train, tmp_path):
    source = """
        import harness
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        harness.attach(name="run")
        for _ in range(2):
            for half in (0, 1):
                (F.mse_loss(model(X[half::2]), Y[half::2]) / 2).backward()
            optimizer.step()
    """
    for _ in range(2):
        job = train(source, ranks=1, plain=True, folder=tmp_path)
    assert (job.column("step"), job.column("samples")) == ([1, 2, 3, 4], [48] * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_line", "code", "end"),
    [
        ("pass", 0, {"status": "finished", "exit_code": 0}),
        ("sys.exit(3)", 3, {"status": "failed", "exit_code": 3}),
        ("os._exit(4)", 4, {"status": "failed", "exit_code": 4}),
        ("{}['label']", 1, {"status": "failed", "exit_code": 1, "error": "KeyError"}),
        ("raise SystemExit(5)", 5, {"status": "stopped"}),
        (
            "def main(): return harness.log(up=1) or 6\nraise SystemExit(main())",
            6,
            {"status": "failed", "exit_code": 6},
        ),
        (
            "import signal; signal.signal(15, lambda *_: sys.exit(0)); signal.raise_signal(15)",
            0,
            {"status": "stopped", "exit_code": 0, "signal": "SIGTERM"},
        ),
        (
            "raise KeyboardInterrupt",
            -signal.SIGINT,
            {"status": "stopped", "exit_code": 130, "signal": "SIGINT"},
        ),
    ],
)
def test_it_records_how_the_process_ended(tmp_path, last_line, code, end):
    script = write_script(tmp_path, f"import os, sys, harness\nharness.attach()\n{last_line}")
    job = run(tmp_path, script, command=PYTHON, check=False)
    (record,) = job.records(0, "end")
    if "error" in record:
        record["error"] = record["error"]["type"]
    assert (job.code, record) == (code, {"event": "end", "time": record["time"], **end})


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("last_line", ["sys.exit(main())", "raise SystemExit(main())"])
def test_it_learns_the_code_that_main_returns(train, last_line, code):
    source = f"""
        import atexit, harness
        def main():
            harness.attach(name="run")
            fit(mlp(), [(X, Y)])
            return {code}
        try:
            {last_line}
        finally:
            atexit._run_exitfuncs()  # The forked test process would skip them.
    """
    (end,) = train(source, ranks=1, plain=True, check=False).records(0, "end")
    assert (end["status"], end["exit_code"]) == ("failed" if code else "finished", code)


def test_a_script_that_trains_on_in_that_line_is_not_left_traced(train):
    source = """
        import harness
        def prepare():
            harness.attach(name="run")
            return mlp()
        def is_traced_after_training(model):
            fit(model, DataLoader(DATA, 2))
            return sys.gettrace() is not None
        sys.exit(is_traced_after_training(prepare()))
    """
    assert train(source, ranks=1, plain=True).code == 0


def test_ctrl_c_stops_spawned_ranks_although_torch_may_let_them_exit_with_0(train):
    # Newer versions of torch raise the interrupt in the parent, which then ends the other rank with SIGTERM.
    interrupt = "import signal; signal.raise_signal(signal.SIGINT)"
    job = spawning(train, end=interrupt, check=False)
    ends = [end for rank in (0, 1) for end in job.records(rank, "end")]
    assert [end["status"] for end in ends] == ["stopped"] * 2
    assert "SIGINT" in [end["signal"] for end in ends]


def test_a_log_folder_that_cannot_be_made_costs_one_warning(train):
    job = train("import harness; harness.attach('toy.py/logs'); fit(mlp(), [(X, Y)])", ranks=1, plain=True)
    (line,) = job.out().splitlines()
    assert line.endswith("toy.py/logs (Not a directory), so this run is not logged.")


@pytest.mark.slow
def test_a_torchrun_restart_continues_the_run(tmp_path):
    need_namespaces()
    source = "import os, harness; harness.attach(); 1 / int(os.environ['TORCHELASTIC_RESTART_COUNT'])"
    torchrun = [*PRIVATE, *PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29500", "--local-addr=127.0.0.1"]
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # A new MASTER_PORT for each attempt.
    job = run(tmp_path, write_script(tmp_path, source), command=torchrun, env=env)
    assert job.run_dir.name.startswith("train-")
    assert [job.records(rank, "end")[-1]["status"] for rank in (0, 1)] == ["finished"] * 2


@pytest.mark.slow
def test_sigterm_is_recorded_and_still_ends_the_process(tmp_path):
    script = write_script(
        tmp_path, "import time, harness; harness.attach(); harness.log(up=1); time.sleep(999)"
    )
    with started(tmp_path, script, command=PYTHON) as job:
        job.until(lambda: job.records(0, "metrics"))
    assert (job.code, job.records(0, "end")[0]["signal"]) == (-signal.SIGTERM, "SIGTERM")


def test_a_torch_that_is_too_old_gets_one_sentence_and_trains_on(train):
    source = """
        import harness
        torch.__version__ = torch.torch_version.TorchVersion("2.4.1")
        harness.attach(name="run")
        report(losses=fit(mlp(), [(X, Y)]))
    """
    run = train(source, ranks=1, plain=True)
    assert run.out().startswith("harness: warning: torch 2.4.1 is older than 2.6, so no steps are logged.\n")
    assert len(run.result()["losses"]) == 2
