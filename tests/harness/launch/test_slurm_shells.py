"""What is typed in `salloc` or `srun --pty bash` is one job, and no job waits for tasks that run nothing."""

import pexpect
import pytest

from tests.harness.jobs import TIMEOUT_S, Job, environment, read_records, wait_until, write_script
from tests.harness.launch.test_clusters import BIN, TRAIN, assert_trained_together
from tests.slurm import SEARCH_PATH, slurm  # noqa: F401

pytestmark = pytest.mark.slow
BASH = "bash --norc"
SHELLS = {
    "salloc": f"salloc -N2 -n2 {BASH}",
    # What a plain `salloc` does on a cluster with LaunchParameters=use_interactive_step.
    "interactive step": f"salloc -N2 -n2 srun --interactive --preserve-env --pty {BASH}",
    "srun --pty": f"srun -N2 -n2 --pty {BASH}",
}


def typed(slurm, folder, shell, *lines):  # noqa: F811
    """Type each line in that shell, on a terminal. Each must exit with 0."""
    env = environment(PATH=f"{BIN}:{SEARCH_PATH}", TERM="dumb")
    terminal = pexpect.spawn(
        slurm.enter[0], [*slurm.enter[1:], *shell.split()], TIMEOUT_S, cwd=folder, env=env
    )
    try:
        for line in lines:
            terminal.expect(r"bash-[\d.]+[#$] ")
            terminal.sendline(f"{line}; echo code $?.")
            terminal.expect(r"code (\d+)\.")
            assert terminal.match[1] == b"0", terminal.before.decode()
        terminal.sendline("exit")
        terminal.expect(pexpect.EOF)
    finally:
        terminal.close(force=True)


def size_of(run):
    return read_records(run / "rank0.jsonl")[0]["world_size"]


@pytest.mark.parametrize("shell", SHELLS)
def test_srun_typed_in_a_shell_trains_one_model_and_plain_python_runs_alone(slurm, tmp_path, shell):  # noqa: F811
    write_script(tmp_path, TRAIN)
    write_script(tmp_path, "", "empty.py")
    alone = "python -m harness --join-timeout 20 --log-dir alone --name"
    together = "srun --overlap python -m harness train.py"
    typed(
        slurm, tmp_path, SHELLS[shell], together, f"{alone} plain empty.py", f"{alone} piped empty.py | cat"
    )
    assert_trained_together(Job(tmp_path), 2, "srun")
    assert [size_of(tmp_path / "alone" / name) for name in ("plain", "piped")] == [1, 1]


@pytest.mark.parametrize("option", ["--pty", "--unbuffered"])
def test_a_step_whose_first_task_has_a_terminal_is_one_job(slurm, tmp_path, option):  # noqa: F811
    write_script(tmp_path, "")
    typed(slurm, tmp_path, SHELLS["srun --pty"], f"srun --overlap {option} python -m harness train.py")
    assert size_of(Job(tmp_path).run_dir) == 2


def test_a_batch_job_that_was_submitted_from_such_a_shell_ignores_the_shells_step(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, "")
    harness = "python -m harness --join-timeout 60"
    commands = f"{harness} --name alone train.py && srun {harness} --name together train.py"
    typed(slurm, tmp_path, SHELLS["srun --pty"], f"sbatch --parsable -N2 -n2 --wrap '{commands}' > id")
    assert slurm.wait(wait_until((tmp_path / "id").read_text).strip()) == "COMPLETED"
    assert [size_of(tmp_path / "logs" / name) for name in ("alone", "together")] == [1, 2]
