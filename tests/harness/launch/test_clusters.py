"""The same script, into one run folder, under every launcher."""

import shutil
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.launch import environment, ports
from harness.launch.options import Options
from tests.harness.jobs import (
    HARNESS,
    PRIVATE,
    ROOT,
    Job,
    read_records,
    run,
    started,
    wait_until,
    write_script,
)
from tests.logs import snapshot
from tests.slurm import need_namespaces, slurm  # noqa: F401

BIN = Path(sys.executable).parent
TRAIN = """
    import os, sys, time, torch
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(torch.randn(24, 2), batch_size=2):
        if "crash" in sys.argv and (os.getenv("RANK"), os.getenv("TORCHELASTIC_RESTART_COUNT")) == ("1", "0"):
            os.abort()
        optimizer.zero_grad()
        model(batch).pow(2).mean().backward()
        optimizer.step()
    print("weights", model.weight.tolist())
"""
RESUMING = """
    import os, signal, time, torch, harness
    signal.signal(signal.SIGUSR1, lambda *_: print("heard"))
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(torch.randn(100_000, 2), batch_size=2, num_workers=1)
    state = harness.resume(model=model, optimizer=optimizer)
    for batch in loader:
        model(batch).pow(2).mean().backward()
        optimizer.step()
        time.sleep(0.05)
        if state.step:
            break
"""


def assert_trained_together(job, world_size, launcher):
    for rank in range(world_size):
        start = job.records(rank, "start")[-1]
        assert (start["rank"], start["world_size"], start["launcher"]) == (rank, world_size, launcher)
        assert job.records(rank, "end")[-1]["status"] == "finished"
        assert len([step for step in job.steps(rank) if step["time"] > start["time"]]) == 12 // world_size
    weights = {job.out(rank).rpartition("weights")[2].splitlines()[0] for rank in range(world_size)}
    assert len(weights) == 1


def program(name, *folders):
    path = next((found for folder in folders if (found := shutil.which(name, path=folder))), None)
    return path or shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "openmpi", "mpich", "deepspeed", "composer"])
def test_under_a_launcher_on_one_host_nothing_needs_exporting(tmp_path, launcher):
    need_namespaces()
    if launcher == "torchrun":
        command = [BIN / "torchrun", "--nproc-per-node=2", "--master-port=29500", "-m", "harness"]
    elif launcher == "openmpi":
        command = [program("mpirun.openmpi"), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        command += ["-np", 2, *HARNESS]
    elif launcher == "mpich":
        # Through a shell, so that the ranks have different parents.
        command = [program("mpirun.mpich"), "-np", 2, "sh", "-c", '"$@"; exit $?', "sh", *HARNESS]
    elif launcher == "deepspeed":
        command = [
            program("deepspeed", BIN),
            "--num_gpus=2",
            "--master_addr=127.0.0.1",
            "--module",
            "harness",
        ]
    else:
        command = [program("composer", ROOT / ".venv-composer/bin"), "-n", 2, "-m", "harness"]
    env = {"DS_ACCELERATOR": "cpu", "PATH": f"{BIN}:/usr/bin:/bin"}
    job = run(tmp_path, write_script(tmp_path, TRAIN), command=[*PRIVATE, *command], env=env)
    assert_trained_together(job, 2, "mpirun" if "mpi" in launcher else launcher)
    assert len(list(job.run_dir.glob("node-*.jsonl"))) == 2


@pytest.mark.slow
def test_srun_with_a_task_per_gpu_restarts_after_a_crash_on_another_node(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, TRAIN)
    srun = "srun python -m harness --max-restarts 1 train.py crash"
    job_id = slurm.submit(tmp_path, srun, "--nodes=2", "--ntasks-per-node=1", "--gpus-per-task=1")
    assert slurm.wait(job_id) == "COMPLETED", (tmp_path / f"slurm-{job_id}.out").read_text()
    job = Job(tmp_path)
    assert_trained_together(job, 2, "srun")
    assert job.run_dir.name == f"train-{job_id}"
    starts = [(start["host"], start["job_id"], start["attempt"]) for start in job.records(1, "start")]
    assert starts == [("node02", job_id, 0), ("node02", job_id, 1)]


@pytest.mark.slow
def test_gpus_per_task_gets_one_warning_unless_the_gpus_are_unbound(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, "")
    steps = "srun python -m harness train.py; echo unbound; srun --gpu-bind=none python -m harness train.py"
    job_id = slurm.submit(tmp_path, steps, "--nodes=1", "--ntasks=2", "--gpus-per-task=1")
    assert slurm.wait(job_id) == "COMPLETED"
    outputs = (tmp_path / f"slurm-{job_id}.out").read_text().split("unbound")
    assert [output.count("--gpus-per-task hides") for output in outputs] == [1, 0], outputs


@pytest.mark.slow
def test_srun_with_a_task_per_node_and_nproc(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, TRAIN)
    job_id = slurm.submit(tmp_path, "srun python -m harness --nproc 2 train.py", "--nodes=2")
    assert slurm.wait(job_id) == "COMPLETED", (tmp_path / f"slurm-{job_id}.out").read_text()
    job = Job(tmp_path)
    assert_trained_together(job, 4, "srun")
    places = [(start["host"], start["local_rank"]) for n in range(4) for start in job.records(n, "start")]
    assert places == [("node01", 0), ("node01", 1), ("node02", 0), ("node02", 1)]


@pytest.mark.slow
def test_array_tasks_share_a_node_and_an_exported_port_but_no_store(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, TRAIN)
    srun = "MASTER_PORT=29500 srun python -m harness train.py"
    job_id = slurm.submit(tmp_path, srun, "--array=0-1", "--ntasks=2", "--nodelist=node01", "--nodes=1")
    assert [slurm.wait(f"{job_id}_{task}") for task in (0, 1)] == ["COMPLETED"] * 2
    for task in (0, 1):
        records = read_records(tmp_path / f"logs/train-{job_id}_{task}/rank1.jsonl")
        assert (records[0]["local_rank"], records[-1]["status"]) == (1, "finished")


@pytest.mark.slow
def test_a_batch_script_without_srun_waits_for_nobody(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, "import os; assert 'RANK' not in os.environ")
    assert slurm.wait(slurm.submit(tmp_path, "python -m harness train.py", "--ntasks=4")) == "COMPLETED"
    assert Job(tmp_path).records(0, "start")[0]["world_size"] == 1


@pytest.mark.slow
def test_the_example_batch_file_saves_on_a_signal_and_requeues_into_the_same_run(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, RESUMING)
    options = ["--parsable", "--ntasks-per-node=1"]
    job_id = slurm.run("sbatch", *options, ROOT / "examples/train.sbatch", "train.py", cwd=tmp_path).strip()
    job = Job(tmp_path)
    wait_until(lambda: job.steps(1) or slurm.state(job_id) == "FAILED")
    slurm.run("scancel", "--signal=USR1", job_id)
    assert wait_until(lambda: {slurm.state(job_id)} & {"PENDING", "FAILED"}) == {"PENDING"}
    # Slurm holds a requeued job back for two minutes, and can fail one that starts in the second it ended.
    time.sleep(3)
    slurm.run("scontrol", "update", f"job={job_id}", "StartTime=now")
    assert slurm.wait(job_id) == "COMPLETED"

    saved = job.records(0, "checkpoint")[0]["step"]
    for rank in (0, 1):
        assert [step["step"] for step in job.steps(rank)] == list(range(1, saved + 2))
        assert [(r["status"], r["exit_code"]) for r in job.records(rank, "end")] == [
            ("stopped", 75),
            ("finished", 0),
        ]
        assert job.out(rank).count("heard") == 1
    assert {event.kind for event in snapshot(job.run_dir).events} & {"planned", "failure"} == {"planned"}


@pytest.mark.slow
def test_scancel_lets_a_rank_with_loader_workers_save(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, RESUMING)
    job_id = slurm.submit(tmp_path, "srun python -m harness train.py")
    job = Job(tmp_path)
    wait_until(lambda: job.steps() or slurm.state(job_id) == "FAILED")
    slurm.run("scancel", job_id)
    assert slurm.wait(job_id) == "CANCELLED"
    assert job.records(0, "checkpoint")[0]["step"] == job.steps()[-1]["step"], job.out()
    assert job.records(0, "end")[0]["signal"] == "SIGTERM"


def by_hand(slurm, tmp_path, stack, nnodes, index, *options):  # noqa: F811
    host = ["unshare", "--uts", "sh", "-c", f'hostname node0{index + 1} && exec "$@"', "sh"]
    where = ["--nnodes", nnodes, "--node-rank", index, "--master-addr", "node01", "--master-port", 29500]
    command = [*slurm.enter, *host, *HARNESS, "--nproc", 1, *where, *options]
    return stack.enter_context(started(tmp_path, "train.py", command=command))


@pytest.mark.slow
def test_nnodes_on_two_hosts(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, TRAIN)
    with ExitStack() as stack:
        jobs = [by_hand(slurm, tmp_path, stack, 2, index) for index in (1, 0)]
        assert [job.wait().code for job in jobs] == [0, 0], jobs[1].output
    assert_trained_together(jobs[0], 2, "harness")
    assert {path.name for path in jobs[0].run_dir.glob("node-*")} == {
        "node-node01.jsonl",
        "node-node02.jsonl",
    }


@pytest.mark.slow
def test_a_node_that_loses_the_first_launcher_ends_its_ranks_and_says_so(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, "import harness, time; harness.log(up=1); time.sleep(999)")
    with ExitStack() as stack:
        first, second = (by_hand(slurm, tmp_path, stack, 2, index) for index in (0, 1))
        second.until(lambda: second.records(1, "metrics"))
        first.process.kill()
        assert second.wait().code == 1
    assert second.output == "harness: lost the first launcher, on node01\n"
    assert second.records(1, "end")[0]["status"] == "stopped"


@pytest.mark.slow
@pytest.mark.parametrize(("index", "missing"), [(0, "for node 1, 2 of 3"), (1, "for node 0 at")])
def test_a_rendezvous_that_cannot_complete_says_where_and_who(slurm, tmp_path, index, missing):  # noqa: F811
    write_script(tmp_path, TRAIN)
    with ExitStack() as stack:
        job = by_hand(slurm, tmp_path, stack, 3, index, "--join-timeout", 1).wait()
    assert (job.code, "node01:29500" in job.output, missing in job.output) == (2, True, True), job.output


def test_a_job_whose_port_is_taken_by_another_job_moves_on_to_the_next(tmp_path):
    need_namespaces()
    script = write_script(
        tmp_path,
        """
        import pytest
        from harness.launch import ports
        from harness.launch.environment import LauncherEnv
        ours = LauncherEnv(size=2, host="127.0.0.1", key="ours")
        theirs = LauncherEnv(size=2, host="127.0.0.1", key="theirs", port=ports.candidates(ours)[0])
        ports.advertise_port(theirs, 1111)
        with pytest.raises(OSError, match="another program"):
            ports.find_port(ours)
        ports.advertise_port(ours, 2222)
        assert ports.find_port(ours) == 2222
        """,
    )
    run(tmp_path, script, command=[*PRIVATE, sys.executable])


@pytest.mark.parametrize(
    ("nodelist", "first"),
    [("n7", "n7"), ("gpu[03-07,11],login", "gpu03"), ("a,b[1-2]", "a"), ("r[1-2]n[08,9]", "r1n08")],
)
def test_the_first_host_of_a_node_list(nodelist, first):
    assert environment.first_host(nodelist) == first


def test_mpirun_inside_slurm_outranks_the_slurm_variables_that_its_ranks_inherit():
    env = {
        "SLURM_JOB_ID": "5",
        "SLURM_PROCID": "0",
        "SLURM_STEP_NUM_TASKS": "1",
        "SLURM_JOB_NODELIST": "n[1-2]",
    }
    env |= {f"OMPI_COMM_WORLD_{name}": value for name, value in {"RANK": "3", "SIZE": "4"}.items()}
    env |= {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "PMIX_NAMESPACE": "9"}
    found = environment.find(Options("train.py"), env)
    assert (found.index, found.size, found.local_index, found.host) == (3, 4, 1, "n1")
    assert len(ports.candidates(found)) == ports.CANDIDATES


@pytest.mark.parametrize(("tasks", "per_node", "nproc"), [(3, "2,1", 1), (2, "1(x2)", 4)])
def test_a_nodes_only_task_is_one_rank_if_another_node_has_several(monkeypatch, tasks, per_node, nproc):
    monkeypatch.setattr(environment, "_default_nproc", lambda env: 4)
    step = {
        "ID": 0,
        "NUM_TASKS": tasks,
        "NUM_NODES": 2,
        "TASKS_PER_NODE": per_node,
        "NODELIST": "node[01-02]",
    }
    env = {f"SLURM_STEP_{name}": str(value) for name, value in step.items()}
    env |= {"SLURM_JOB_ID": "7", "SLURM_PROCID": str(tasks - 1), "SLURM_LOCALID": "0", "SLURM_NODEID": "1"}
    assert environment.find(Options("train.py"), env).nproc == nproc
