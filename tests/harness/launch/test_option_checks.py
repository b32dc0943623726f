"""An option that describes another job is refused, and a needless one gets a line."""

import pytest

from harness.errors import Refusal
from harness.launch import environment, option_checks, options
from tests.harness.jobs import run, write_script

STEP = {"ID": "0", "NUM_TASKS": "4", "NUM_NODES": "2", "TASKS_PER_NODE": "2(x2)", "NODELIST": "node[01-02]"}
SRUN = {f"SLURM_STEP_{name}": value for name, value in STEP.items()}
SRUN |= {"SLURM_JOB_ID": "7", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_NODEID": "1"}
RANKS = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "node01", "MASTER_PORT": "29500"}
TORCHRUN = RANKS | {"LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none"}
# Reserved for documentation, so no host has it. It is only ever bound, which sends nothing.
ELSEWHERE = "192.0.2.1"


def remarks(flags, env):
    given = options.parse([*flags.split(), __file__])
    own = environment.find(given, env | {"CUDA_VISIBLE_DEVICES": ""})
    option_checks.refuse_contradictions(given, own)
    return [remark.split()[0] for remark in option_checks.remarks(given, own, own.size * own.nproc)]


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ("--nnodes 3", SRUN, "--nnodes says 3, but srun uses 2"),
        ("--nnodes 2", TORCHRUN, "--nnodes says 2, but torchrun uses 1"),
        ("--nproc 2", SRUN, "Leave out --nproc, or start one task"),
        ("--nproc 2", TORCHRUN, r"Leave out --nproc\."),
        ("--node-rank 1", {}, "needs --nnodes"),
        (f"--master-addr {ELSEWHERE} --master-port 29500", {}, "give --nnodes and --node-rank too"),
    ],
)
def test_an_option_that_describes_another_job_is_refused(flags, env, message):
    with pytest.raises(Refusal, match=message):
        remarks(flags, env)


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        ("--nnodes 2 --grace 240 --master-addr node01 --master-port 29500", SRUN, []),
        ("--nnodes 2 --node-rank 1 --master-addr node01 --master-port 29500", {}, []),
        # A batch script expands $SLURM_NODEID before srun runs, to 0 for every node.
        ("--nnodes 2 --node-rank 0", SRUN, ["--node-rank"]),
        ("--nnodes 2", RANKS, ["--nnodes"]),
        ("--ranks-per-batch 2", SRUN, []),
        ("--ranks-per-batch 3", SRUN, ["--ranks-per-batch"]),
        ("--grace 240", TORCHRUN, ["--grace"]),
        ("--nproc 2 --master-addr 127.0.0.1 --master-port 29500", {}, ["--master-addr", "--master-port"]),
        (f"--nnodes 1 --node-rank 0 --master-addr {ELSEWHERE}", {}, ["--master-addr"]),
    ],
)
def test_a_needless_option_gets_a_line(flags, env, named):
    assert remarks(flags, env) == named


def test_the_line_is_printed_once_and_a_refused_job_starts_nothing(tmp_path):
    script = write_script(tmp_path, "")
    job = run(tmp_path, "--master-addr", ELSEWHERE, script, check=False)
    assert (job.code, job.output.count("\n"), (tmp_path / "logs").exists()) == (2, 1, False)
    assert run(tmp_path, "--master-port", 29500, script).output.count("--master-port is not used") == 1
