"""One rank, from the command line to the log."""

import json
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor

import pexpect
import pytest

from harness.launch import run_folder
from harness.launch.options import Options
from tests.harness.environments import only_torch
from tests.harness.jobs import HARNESS, ROOT, TIMEOUT_S, environment, run, started, write_script

SELF_PORTRAIT = """
    import json, os, pickle, sys
    import sibling
    class Config: pass
    pickle.dumps(Config())
    names = sorted(name for name in globals() if name.startswith("__"))
    exported = [name for name in os.environ if name in ("RANK", "WORLD_SIZE") or name.startswith("DMON")]
    print(json.dumps([sys.argv, sys.path, __name__, __file__, __package__, names, exported]))
    sys.exit(7)
"""


@pytest.mark.parametrize("target", [["code/train.py"], ["-m", "package.train"]])
def test_a_script_sees_what_plain_python_shows_it(tmp_path, target):
    for name in ("code", "package"):
        (tmp_path / name).mkdir()
        write_script(tmp_path / name, SELF_PORTRAIT)
    write_script(tmp_path / "code" if len(target) == 1 else tmp_path, "", "sibling.py")
    args = [*target, "--nproc", "9", "-m", "--", "two words", "--hf_token", "hunter2"]

    plain = run(tmp_path, *args, command=[sys.executable], check=False)
    job = run(tmp_path, *args, check=False)

    assert (job.code, plain.code) == (7, 7), job.output
    assert json.loads(job.out()) == json.loads(plain.output.replace("hunter2", "***"))
    assert job.records(0, "start")[0]["argv"] == [*args[:-1], "***"]
    assert [(r["status"], r["exit_code"]) for r in job.records(0, "end")] == [("failed", 7)]
    launch, exited = job.node_records("launch")[0], job.node_records("exit")[0]
    assert (launch["v"], launch["pid"], exited["exit_code"]) == (1, job.process.pid, 7)


@pytest.mark.slow
def test_the_same_name_continues_a_run_and_refuses_a_second_writer(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, sys, time, numpy, torch, harness
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], 0.1)
        start = int(sys.argv[1])
        for step in range(start + 1, start + 6):
            weight.sum().backward()
            optimizer.step()
            harness.log(step=step, a=torch.tensor(step), b=numpy.float32(0.5), c=float("nan"), d="text")
        while not os.path.exists("go"):
            time.sleep(0.1)
        """,
    )
    with started(tmp_path, "--name", "same", script, 0) as first:
        first.until(lambda: len(first.steps()) == 5)
        second = run(tmp_path, "--name", "same", script, 0, check=False)
        (tmp_path / "go").touch()
        first.wait()
    assert second.code == 2
    assert "a live job is writing" in second.output
    assert first.records(0, "metrics")[2]["metrics"] == {"a": 3, "b": 0.5, "c": "nan"}
    assert first.output.count("d (str) is left out") == 1

    log = first.run_dir / "rank0.jsonl"
    log.write_bytes(log.read_bytes() + b'{"event":"step","st')
    run(tmp_path, script, 2, env={"DMON_RUN": "same"})
    log.write_bytes(log.read_bytes().replace(b'{"event":"step","st\n', b""))
    assert [start["attempt"] for start in first.records(0, "start")] == [0, 1]
    assert [step["step"] for step in first.steps()] == [1, 2, 3, 4, 5, 3, 4, 5, 6, 7]


@pytest.mark.slow
def test_a_rank_keeps_its_last_lines_through_os_exit(tmp_path):
    script = write_script(tmp_path, "import os, harness; harness.log(last=1); os._exit(0)")
    job = run(tmp_path, "--nproc", 1, script)
    assert job.records(0, "metrics")[0]["metrics"] == {"last": 1}
    assert job.records(0, "end")[0]["status"] == "finished"


def test_thirty_jobs_of_one_second_get_thirty_folders(tmp_path):
    options = Options(script="train.py", log_dir=tmp_path)
    with ProcessPoolExecutor(4) as pool:
        assert len(set(pool.map(run_folder.claim, [options] * 30, [None] * 30))) == 30


def test_a_slurm_job_continues_only_the_run_of_the_same_command(tmp_path):
    def claim(*args):
        with ProcessPoolExecutor(1) as pool:
            return (
                pool.submit(run_folder.claim, Options("train.py", args, log_dir=tmp_path), "77").result().name
            )

    assert [claim("--lr=1"), claim("--lr=2"), claim("--lr=1")] == ["train-77", "train-77-2", "train-77"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full", "unwritable"])
def test_a_bad_log_disk_costs_one_warning(tmp_path, fault):
    if fault == "full":
        (tmp_path / "logs/run").mkdir(parents=True)
        for name in ("rank0.jsonl", "rank0.out", "rank1.jsonl", "rank1.out"):
            (tmp_path / "logs/run" / name).symlink_to("/dev/full")
    else:
        (tmp_path / "logs").touch()
    script = write_script(tmp_path, "import harness; print('x' * 100_000); harness.log(a=1); print('done')")
    job = run(tmp_path, "--nproc", 2, "--name", "run", script)
    assert job.output.count("cannot write") == 1
    assert "done" in job.output


@pytest.mark.slow
def test_a_script_on_a_terminal_sees_one_and_can_read_it(tmp_path):
    script = write_script(tmp_path, "import os; print(os.get_terminal_size().columns, input('name? ') * 2)")
    child = pexpect.spawn(
        HARNESS[0],
        [*HARNESS[1:], str(script)],
        TIMEOUT_S,
        cwd=tmp_path,
        env=environment(),
        dimensions=(24, 97),
    )
    child.expect_exact("name? ")
    child.sendline("ab")
    child.expect_exact("97 abab")
    child.expect(pexpect.EOF)
    assert child.wait() == 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "name the script"),
        (["absent.py"], "cannot open absent.py"),
        (["--nproc", "0", "train.py"], "1 or more"),
        (["--grace", "nan", "train.py"], "seconds above 0"),
        (["--name", "a/b", "train.py"], "--log-dir takes the path"),
        (["--nnodes", "2", "train.py"], "--node-rank"),
        (["--nproc", "1", "--nnodes", "2", "--node-rank", "1", "train.py"], "--master-addr"),
    ],
)
def test_wrong_usage_gets_a_sentence(tmp_path, args, message):
    write_script(tmp_path, "")
    job = run(tmp_path, *args, check=False)
    assert (job.code, message in job.output, "Traceback" in job.output) == (2, True, False)
    assert not (tmp_path / "logs").exists()


def test_importing_the_harness_loads_no_torch_and_plain_python_ignores_it(tmp_path):
    source = """
        import sys, harness
        harness.log(loss=1.0, step=3)
        state = harness.resume(extra={"best": 9})
        assert (list(state.epochs(2)), list(state.steps(2)), state.extra) == ([0, 1], [0, 1], {"best": 9})
        assert "torch" not in sys.modules
    """
    run(tmp_path, write_script(tmp_path, source), command=[sys.executable])
    assert not (tmp_path / "logs").exists()


def test_the_launcher_of_a_one_rank_job_imports_no_torch(tmp_path):
    source = "import os; assert 'libtorch' not in open(f'/proc/{os.getppid()}/maps').read()"
    run(tmp_path, write_script(tmp_path, source), env={"CUDA_VISIBLE_DEVICES": "0"})


@pytest.mark.slow
def test_runs_from_a_mounted_checkout_where_only_torch_is_installed(tmp_path):
    for package in ("harness", "dmon"):
        shutil.copytree(ROOT / package, tmp_path / "mount" / package)
    script = write_script(
        tmp_path,
        """
        import importlib.util, torch, harness
        assert not any(map(importlib.util.find_spec, ["numpy", "psutil", "pynvml", "msgspec", "parsers"]))
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in harness.resume(model=model, optimizer=optimizer, every=1).steps(3):
            model(torch.randn(4, 2)).pow(2).mean().backward()
            optimizer.step()
        """,
    )
    python = [only_torch(tmp_path / "image"), "-m", "harness"]
    job = run(tmp_path, "--nproc", 2, script, command=python, env={"PYTHONPATH": str(tmp_path / "mount")})
    assert [len(job.steps(rank)) for rank in (0, 1)] == [3, 3]
    assert job.records(0, "checkpoint")


@pytest.mark.slow
def test_ranks_order_a_set_of_words_equally(tmp_path):
    script = write_script(tmp_path, 'print("vocabulary", list(set("the quick brown fox jumps")))')
    job = run(tmp_path, "--nproc", 2, script)
    first, second = (job.out(rank).partition("vocabulary")[2] for rank in range(2))
    assert first == second != ""
