"""Jobs on two real Slurm nodes, seen from the login node and from their own batch script."""

import json
import shutil
import sys
from contextlib import contextmanager

import psutil
import pytest

from dmon.slurm.steps import overlap
from tests.commands import installed, refused, running
from tests.dmon.stacks.hangs import FAULTS, SCRIPT, arrived, functions, kill, ranks_in, settled, stacks_of
from tests.harness.jobs import wait_until, write_script
from tests.screens import DMON
from tests.slurm import slurm  # noqa: F401

pytestmark = pytest.mark.slow
TWO_NODES = ("--nodes=2", "--ntasks-per-node=1")
TORCHRUN = "torchrun --nnodes=2 --nproc-per-node=2 --node-rank=$SLURM_NODEID --master-addr=node01 train.py"
# Ranks without torch, which start at once. Only a function's name says that it waits.
LIGHT = """
import os, time
from pathlib import Path
rank = os.environ["SLURM_PROCID"]
def barrier(): time.sleep(600)
def wait_for_shard(): time.sleep(600)
print("step 1/100 loss 2.0", flush=True)
Path("pid" + rank).write_text(str(os.getpid()))
os.rename("pid" + rank, "arrived" + rank)
wait_for_shard() if rank == os.environ.get("CULPRIT", "1") else barrier()
"""


@pytest.fixture
def cluster(slurm):  # noqa: F811
    """`login` is a command prefix under which, as on a real login node, no process of a job can be seen."""
    slurm.login = [*slurm.enter, "unshare", "--pid", "--fork", "--mount-proc"]
    return slurm


@contextmanager
def submitted(cluster, folder, line, *options, source=LIGHT, ranks=2, **env):
    write_script(folder, source)
    job = cluster.submit(folder, line, *(options or TWO_NODES), env=env)
    try:
        wait_until(lambda: arrived(folder, ranks) or cluster.state(job) not in ("PENDING", "RUNNING"))
        assert arrived(folder, ranks), [path.read_text() for path in folder.glob("*.out")]
        yield job
    finally:
        cluster.run("scancel", "--signal=KILL", "--full", job, check=False)
        cluster.run("scancel", job, check=False)
        cluster.wait(job)


def assert_rank_1_is_named(report):
    assert report["suspect"] == {"rank": 1, "host": "node02"}, report
    assert [(group["ranks"], group["hosts"]) for group in report["groups"]] == [
        ([1], ["node02"]),
        ([0], ["node01"]),
    ]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_hang_is_traced_to_its_rank_host_and_line(cluster, tmp_path, fault):
    with submitted(cluster, tmp_path, "srun python train.py", source=SCRIPT, FAULT=fault) as job:
        report = settled("--job", job, enter=cluster.login)
        assert (psutil.Process(arrived(tmp_path, 2)[1]).status() == "stopped") == (fault == "stop")
    assert_rank_1_is_named(report)
    assert FAULTS[fault] in functions(report["groups"][0])


def test_under_torchrun_the_ranks_are_not_sruns_tasks(cluster, tmp_path):
    line = f"srun sh -c '{TORCHRUN}'"
    with submitted(cluster, tmp_path, line, source=SCRIPT, ranks=4, FAULT="sleep", CULPRIT="2") as job:
        report = settled(tmp_path / f"slurm-{job}.out", enter=cluster.login)
    assert report["suspect"] == {"rank": 2, "host": "node02"} and ranks_in(report) == [[2], [0, 1, 3]]


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("srun python train.py", ("--output=train.log", "--gpus-per-task=1", "--exclusive")),
        ("srun python train.py | tee train.log", ("--gres=gpu:2", "--cpus-per-task=16")),
    ],
)
def test_a_log_whose_name_has_no_job_id_leads_to_the_job(cluster, tmp_path, line, options):
    with submitted(cluster, tmp_path, line, *TWO_NODES, *options):
        assert_rank_1_is_named(stacks_of(tmp_path / "train.log", enter=cluster.login))


def test_of_two_steps_in_one_job_sruns_pid_picks_its_own(cluster, tmp_path):
    other = "mkdir other; (cd other; CULPRIT=0 srun --overlap python ../train.py) &"
    line = f"{other} srun --overlap python train.py & echo $! > srun; wait"
    with submitted(cluster, tmp_path, line) as job:
        wait_until(lambda: arrived(tmp_path / "other", 2))
        assert stacks_of("--job", job, enter=cluster.login)["suspect"] is None
        on_node01 = [*cluster.enter, "unshare", "--uts", "sh", "-c", 'hostname node01 && exec "$@"', "sh"]
        assert_rank_1_is_named(stacks_of("--pid", int((tmp_path / "srun").read_text()), enter=on_node01))


def test_a_rank_that_has_vanished_is_named(cluster, tmp_path):
    options = ("--nodes=2", "--ntasks-per-node=2")
    with submitted(cluster, tmp_path, "srun python train.py", *options, ranks=4, CULPRIT="3") as job:
        kill(pids := arrived(tmp_path, 4)[3:])
        wait_until(lambda: not psutil.pid_exists(pids[0]))
        report = stacks_of("--job", job, enter=cluster.login)
    assert report["suspect"] == {"rank": 3, "host": "node02"} and ranks_in(report) == [[0, 1, 2]]


def test_wait_in_the_batch_script_leaves_the_stacks_in_the_cancelled_jobs_log(cluster, tmp_path):
    wait = f"until [ -e arrived0 -a -e arrived1 ]; do sleep 0.1; done; {DMON} wait slurm-$SLURM_JOB_ID.out"
    # The line that is quoted must not count as a step.
    source = LIGHT.replace(
        "shard(): time.sleep(600)", "shard(): time.sleep(600); print('step 9/100 loss 0.5')"
    )
    line = f"srun python train.py & {wait} --hang-after 2; echo $? > code; scancel $SLURM_JOB_ID; wait"
    with submitted(
        cluster, tmp_path, line, *TWO_NODES, "--gres=gpu:2", "--cpus-per-task=16", source=source
    ) as job:
        assert cluster.wait(job) == "CANCELLED"
    log = tmp_path / f"slurm-{job}.out"
    assert "Rank 1 (node02) is in wait_for_shard (train.py:6); rank 0 waits for it." in log.read_text()
    assert (tmp_path / "code").read_text() == "3\n"
    (run,) = json.loads(installed("status", log, "--json").out)["runs"]
    assert (run["state"], run["step"], run["loss"]["last"]) == ("stopped", 1, 2.0)
    assert refused(installed("stacks", "--job", job, enter=cluster.login), "Only a running job has stacks")


def test_the_job_can_start_a_step_with_all_its_gpus_while_dmons_step_runs(cluster, tmp_path):
    own = " ".join(overlap("$SLURM_JOB_ID", ["node01", "node02"], 300))
    hold = f"{own} sh -c 'touch held$SLURM_PROCID; sleep 600' & until [ -e held1 ]; do sleep 0.1; done"
    line = f"{hold}; srun --immediate=20 --gres=gpu:2 python train.py"
    with submitted(cluster, tmp_path, line, *TWO_NODES, "--gres=gpu:2") as job:
        assert_rank_1_is_named(stacks_of("--job", job, enter=cluster.login))


def test_one_srun_can_carry_the_answers_of_several_nodes(cluster, tmp_path):
    """As it does for a job on more nodes than dmon starts sruns."""
    source = LIGHT.replace("wait_for_shard() if", "def deep(n): deep(n - 1) if n else wait_for_shard() if")
    code = "import dmon.stacks.asking as a, tui.cli; a.MOST_SRUNS = 1; tui.cli.main()"
    with submitted(cluster, tmp_path, "srun python train.py", source=source + "deep(50)") as job:
        report = json.loads(cluster.run(sys.executable, "-c", code, "stacks", "--job", job, "--json"))
    assert_rank_1_is_named(report)
    assert [len(group["stack"]) for group in report["groups"]] == [53, 53]


def test_a_node_that_does_not_answer_is_the_finding_and_the_other_still_answers(cluster, tmp_path):
    slurmd = psutil.Process(cluster.daemons["node02"].pid)
    with submitted(cluster, tmp_path, "srun python train.py") as job:
        slurmd.suspend()
        try:
            report = stacks_of("--job", job, "--timeout=20", enter=cluster.login)
        finally:
            slurmd.resume()
    assert report["suspect"] == {"rank": 1, "host": "node02"} and ranks_in(report) == [[0]], report
    assert report["findings"][0] == "node02 did not answer in 20 s."


def test_an_srun_that_has_made_its_own_job_leads_to_it(cluster, tmp_path):
    write_script(tmp_path, LIGHT)
    line = f"srun --nodes=2 {sys.executable} train.py > train.log"
    with running(*cluster.enter, "sh", "-c", f"exec {line}", cwd=tmp_path) as srun:
        wait_until(lambda: arrived(tmp_path, 2))
        report = stacks_of(tmp_path / "train.log", enter=cluster.enter)
        kill(arrived(tmp_path, 2))
        srun.wait()
    assert_rank_1_is_named(report)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
def test_mpiruns_ranks_in_an_arrays_task(cluster, tmp_path):
    line = "mpirun --allow-run-as-root --mca oob_tcp_if_include lo --bind-to none python train.py"
    source = LIGHT.replace("SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    with submitted(cluster, tmp_path, line, *TWO_NODES, "--array=3", source=source) as job:
        assert_rank_1_is_named(stacks_of("--job", f"{job}_3", enter=cluster.login))
