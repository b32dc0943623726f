"""A command under `dmon run` behaves as it does without it, and nothing is installed for it."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from harness.follow.command import stem_of
from tests.harness.environments import only_torch
from tests.harness.followed import DMON, DMON_RUN, STEPS, TRAIN, assert_finished, runs
from tests.harness.jobs import HARNESS, ROOT, Job, environment, run, started, wait_until, write_script
from tests.logs import write_run
from tests.screens import Terminal

PYTHON = sys.executable
NOTHING = "dmon: nothing trained"


def piped(folder, *command, prefix=DMON_RUN, stdin="", **env):
    """With both streams read to their end, as a shell's pipe is."""
    env = environment(**{"PYTHONPATH": ""} | env)
    words = [*prefix, *map(str, command)]
    return subprocess.run(
        words, cwd=folder, env=env, input=stdin, capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize("command", [["sh", "-c", "cat; exit 7"], [PYTHON, "-c", "print(input()); exit(7)"]])
def test_input_output_and_the_exit_code_are_the_commands_and_one_line_says_that_nothing_trained(
    tmp_path, command
):
    done = piped(tmp_path, *command, stdin="hello\n")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout, line.startswith(NOTHING)) == (7, "hello\n", True)
    assert not list(tmp_path.iterdir())


def test_the_command_has_dmons_pid_its_signals_and_three_more_variables(tmp_path):
    # Built-ins alone, since a program that counted the shell's children would be one of them.
    children = "read -r pids < /proc/$$/task/$$/children; echo children $pids"
    show = ["sh", "-c", f"{children}; grep ^Sig[IB] /proc/self/status; env"]
    plain, followed = (
        set(piped(tmp_path, *show, prefix=each, LANG="C").stdout.splitlines()) for each in ([], DMON_RUN)
    )
    changed = {line.partition("=")[0] for line in plain ^ followed}
    assert changed == {"PYTHONPATH", "PYTHON_DMON_RUN", "DMON_COMMAND_PID"}
    with started(tmp_path, "sh", "-c", "echo $$; exec sleep 999", command=DMON_RUN) as job:
        job.until(lambda: job.output)
    assert (job.code, int(job.output.split()[0])) == (-signal.SIGTERM, job.process.pid)


def test_its_own_options_end_at_the_command(tmp_path):
    done = piped(
        tmp_path, "--name", "a", "--", "X=1", "env", "Y=2", "sh", "-c", 'echo $X$Y "$@"', "--", "--name", "--"
    )
    assert done.stdout == "12 --name --\n"


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ([], 2, "needs a command"),
        (["--name", "a/b", "true"], 2, "cannot name"),
        (["absent"], 127, "cannot run absent"),
    ],
)
def test_a_wrong_line_gets_one_message(tmp_path, command, code, words):
    done = piped(tmp_path, *command)
    assert (done.returncode, words in done.stderr, done.stderr.count("\n")) == (code, True, 1)


@pytest.mark.parametrize("name", ["run", "stacks"])
def test_a_folder_of_a_commands_name_opens_as_in_the_first_release(tmp_path, name):
    for folder in (name, "other"):
        write_run(tmp_path / folder)
    assert "FINISHED" in piped(tmp_path, name, prefix=DMON).stdout
    assert "other" in piped(tmp_path, name, "other", "--hang-after", 5, prefix=DMON).stdout
    write_script(tmp_path, "#!/bin/sh\necho started", "job.sh").chmod(0o755)
    assert [piped(tmp_path, *line).stdout for line in (["./job.sh"], ["sh", "job.sh"])] == ["started\n"] * 2


@pytest.mark.parametrize(
    ("line", "stem"),
    [
        ("torchrun --nproc-per-node 8 src/train.py --config base.py", "train"),
        ("python -m torch.distributed.run -m lm.pretrain", "lm.pretrain"),
        ("bash -c 'cd src && python train.py'", "train"),
        ("bash scripts/finetune.sh", "finetune"),
        ("/opt/bin/axolotl train qlora.yml", "axolotl"),
    ],
)
def test_a_run_is_named_after_the_script(line, stem):
    assert stem_of(shlex.split(line)) == stem


def test_a_python_without_torch_loads_nothing_and_runs_its_own_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", "OWN = True", "sitecustomize.py")
    show = "import sys, sitecustomize as s; print(s.OWN, sys.path, sorted(sys.modules.keys() - {'atexit'}))"
    site = str(tmp_path / "site")
    plain, followed = (
        piped(tmp_path, PYTHON, "-c", show, prefix=each, PYTHONPATH=site) for each in ([], DMON_RUN)
    )
    assert followed.stdout == plain.stdout and plain.stdout.startswith("True")


@pytest.mark.slow
def test_only_the_observer_becomes_importable_where_only_torch_is_installed(tmp_path):
    after = """
import harness, importlib.util as util
harness.log(accuracy=0.5)
assert not any(map(util.find_spec, ["rich", "textual", "psutil", "pynvml", "numpy", "parsers", "tui"]))
"""
    command = [*DMON_RUN, only_torch(tmp_path / "env")]
    job = run(
        tmp_path, write_script(tmp_path, TRAIN), command=command, env={"PYTHONPATH": "", "AFTER": after}
    )
    assert_finished(job, 1)
    assert job.steps()[0]["ram_bytes"] > 0 and job.records(0, "metrics")[0]["metrics"] == {"accuracy": 0.5}


@pytest.mark.slow
def test_a_job_in_a_conda_environment_with_an_older_torch(tmp_path):
    if not (python := ROOT / ".venv-composer/bin/python").exists():
        pytest.skip("Composer's environment is not installed")
    script = write_script(tmp_path, TRAIN)
    assert_finished(run(tmp_path, script, "fork", command=[*DMON_RUN, python], env={"PYTHONPATH": ""}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{PYTHON} -I train.py", "-I keeps the observer out"),
        (f"PYTHONPATH=. {PYTHON} train.py", "its PYTHONPATH was replaced"),
        (
            f"echo 'OWN = 1' > harness.py; {PYTHON} train.py; {PYTHON} train.py",
            "of its own that is called harness",
        ),
    ],
    ids=["-I", "PYTHONPATH", "harness.py"],
)
def test_where_the_observer_cannot_load_the_job_runs_on_and_one_line_says_why(tmp_path, line, words):
    write_script(tmp_path, TRAIN)
    done = piped(tmp_path, "sh", "-c", line, AFTER="time.sleep(2)")
    (message,) = done.stderr.splitlines()
    assert (done.returncode, words in message, "weights" in done.stdout) == (0, True, True), message
    assert not runs(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "code", "state"),
    [("raise SystemExit(0)", 0, "finished"), ("raise SystemExit(5)", 5, "failed")],
)
def test_an_exit_code_that_python_tells_nobody(tmp_path, after, code, state):
    # This parent waits late, so that the code can be read on any kernel.
    parent = "import subprocess, sys, time, os; p = subprocess.Popen(sys.argv[1:])"
    parent += "; os.waitid(os.P_PID, p.pid, os.WEXITED | os.WNOWAIT); time.sleep(3); sys.exit(p.wait())"
    done = piped(tmp_path, PYTHON, "-c", parent, PYTHON, write_script(tmp_path, TRAIN), AFTER=after)
    assert (done.returncode, done.stderr, runs(tmp_path)[0]["state"]) == (code, "", state)


@pytest.mark.slow
def test_a_script_that_fails_before_it_trains_is_a_failed_run(tmp_path):
    done = piped(tmp_path, PYTHON, write_script(tmp_path, "import torch\nopen('shard.bin')"))
    (found,) = runs(tmp_path)
    assert (done.returncode, found["state"]) == (1, "failed") and "shard.bin" in found["diagnosis"]["message"]


@pytest.mark.slow
def test_a_rank_keeps_its_terminal_and_ctrl_c(tmp_path):
    at_step_3 = "print('size', *os.get_terminal_size(), 'got', input('name? ')); time.sleep(999)"
    env = environment(AT_STEP_3=at_step_3)
    with Terminal(*DMON_RUN, PYTHON, write_script(tmp_path, TRAIN), cwd=tmp_path, env=env) as terminal:
        terminal.wait_for("name?")
        terminal.press("gpt\n")
        terminal.wait_for("size 80 24 got gpt")
        terminal.press("\x03")
        terminal.exit_code()
        assert terminal.child.signalstatus == signal.SIGINT and "KeyboardInterrupt" in terminal.text
    assert runs(tmp_path)[0]["state"] == "stopped"


@pytest.mark.slow
def test_output_to_a_file_can_be_synced_and_goes_on_if_the_sidecar_is_killed(tmp_path):
    at_step_3 = """
sys.stdout.reconfigure(encoding="utf-8")
print("synced", flush=True)
os.fsync(sys.stdout)
while not Path("go").exists(): time.sleep(0.1)
print("x" * 200_000)
"""
    script = write_script(tmp_path, TRAIN)
    with started(tmp_path, PYTHON, script, command=DMON_RUN, env={"AT_STEP_3": at_step_3}) as job:
        job.until(lambda: "synced" in job.output)
        assert len(psutil.Process(job.process.pid).children()) == 1, "the loader's worker, and no sidecar"

        def sidecars():
            everyone = psutil.process_iter(["open_files"])
            return [
                p
                for p in everyone
                if str(job.run_dir / "rank0.out") in (f.path for f in p.info["open_files"] or ())
            ]

        os.kill(wait_until(sidecars)[0].pid, signal.SIGKILL)
        (tmp_path / "go").touch()
        assert (job.wait().code, job.output.count("x") >= 200_000, "weights" in job.output) == (0, True, True)
    assert len(job.steps()) == STEPS


@pytest.mark.slow
def test_before_the_harness_it_only_passes_its_options_on(tmp_path):
    script = write_script(tmp_path, TRAIN)
    done = piped(tmp_path, "--name", "gpt", *HARNESS, script, PYTHONPATH=str(ROOT))
    assert [(each["name"], each["step"]) for each in runs(tmp_path)] == [("gpt", STEPS)]
    assert "dmon:" not in done.stderr


@pytest.mark.slow
def test_a_modules_buffered_last_lines_reach_its_file(tmp_path):
    write_script(tmp_path, TRAIN)
    done = piped(tmp_path, PYTHON, "-m", "train", AFTER="print('the end')", PYTHONUNBUFFERED="")
    assert done.stdout.endswith("the end\n") and Job(tmp_path).out().endswith("the end\n")


@pytest.mark.slow
def test_a_script_that_has_attached_before_it_imports_torch_keeps_its_own_log(tmp_path):
    script = write_script(tmp_path, f"import harness; harness.attach(name='gpt')\n{TRAIN}")
    assert "dmon:" not in piped(tmp_path, PYTHON, script).stderr
    assert [(each["name"], each["step"]) for each in runs(tmp_path)] == [("gpt", STEPS)]
    wait_until(lambda: [folder.name for folder in (tmp_path / "logs").iterdir()] == ["gpt"])


@pytest.mark.slow
def test_a_native_sleep_that_holds_the_gil_is_not_cut_short(tmp_path):
    at_step_3 = "print('seconds left', __import__('ctypes').PyDLL(None).sleep(9))"
    assert (
        "seconds left 0" in piped(tmp_path, PYTHON, write_script(tmp_path, TRAIN), AT_STEP_3=at_step_3).stdout
    )
    assert Job(tmp_path).node_records("stall")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "env", "rank", "message"),
    [
        (["fork"], {"AFTER": "open('best.pt')"}, None, "the command raised FileNotFoundError"),
        ([], {"AFTER": "sys.exit('the loss is NaN')"}, 0, "the loss is NaN"),
        ([], {"AT_START": "import atexit; atexit.register(os.abort)"}, 0, "aborted"),
    ],
    ids=["the ranks' parent", "an exit's message", "an exit handler"],
)
def test_a_failure_after_the_last_step(tmp_path, words, env, rank, message):
    script = write_script(tmp_path, f"import os; exec(os.environ.get('AT_START', ''))\n{TRAIN}")
    assert piped(tmp_path, PYTHON, script, *words, **env).returncode
    (found,) = wait_until(lambda: [each for each in runs(tmp_path) if each["state"] != "running"])
    assert (found["state"], found["diagnosis"]["rank"]) == ("failed", rank)
    assert message in found["diagnosis"]["message"]


@pytest.mark.slow
def test_wait_follows_a_command_from_run_to_run(tmp_path):
    write_script(tmp_path, TRAIN)
    line = f"{PYTHON} train.py; until [ -e go ]; do sleep 0.1; done; AT_STEP_3='1 / 0' {PYTHON} train.py"
    with started(tmp_path, "sh", "-c", line, command=DMON_RUN) as job:
        job.until(lambda: job.records(0, "end"))
        assert run(tmp_path, "wait", "--timeout", 1, command=DMON, check=False).code == 4
        (tmp_path / "go").touch()
        waited = run(tmp_path, "wait", command=DMON, check=False)
    assert waited.code == 1 and "ZeroDivisionError" in waited.output
    assert run(tmp_path, "wait", command=DMON, check=False).code == 1


@pytest.mark.slow
def test_a_script_that_replaces_itself_begins_another_run(tmp_path):
    after = "os.execve(sys.executable, [sys.executable, __file__], os.environ | {'AFTER': ''})"
    piped(tmp_path, PYTHON, write_script(tmp_path, TRAIN), AFTER=after)
    assert [(each["state"], each["step"], each["attempts"]) for each in runs(tmp_path)] == [
        ("finished", STEPS, 1)
    ] * 2


@pytest.mark.slow
def test_a_group_that_does_not_train_after_one_that_has_is_no_run(tmp_path):
    write_script(tmp_path, TRAIN)
    evaluate = TRAIN.replace("    torch.manual_seed(0)", "    return dist.barrier()").replace(
        "store", "other"
    )
    write_script(tmp_path, evaluate, "evaluate.py")
    job = run(tmp_path, "sh", "-c", f"{PYTHON} train.py fork; {PYTHON} evaluate.py fork", command=DMON_RUN)
    assert_finished(job)
    assert run(tmp_path, "wait", command=DMON).code == 0


@pytest.mark.slow
def test_a_log_folder_that_cannot_be_made_costs_one_line(tmp_path):
    done = piped(tmp_path, "--log-dir", "train.py/logs", PYTHON, write_script(tmp_path, TRAIN))
    (line,) = done.stderr.splitlines()
    assert done.returncode == 0 and "cannot write" in line


@pytest.mark.parametrize(("in_slurm", "found"), [({}, []), ({"SLURM_JOB_ID": "7"}, [("train-7", "failed")])])
def test_a_batch_job_that_fails_before_it_imports_torch_leaves_a_run_to_wait_for(tmp_path, in_slurm, found):
    piped(tmp_path, PYTHON, write_script(tmp_path, "import flash_attn_absent"), **in_slurm)
    assert [(each["name"], each["state"]) for each in runs(tmp_path)] == found
    assert all("flash_attn_absent" in each["diagnosis"]["message"] for each in runs(tmp_path))
