"""A torch that the harness cannot work with costs the job one sentence."""

import re
import socket
from contextlib import ExitStack

import pytest

from harness.launch import torch_check
from tests.harness.jobs import ROOT, run, started, write_script

# As a build with USE_DISTRIBUTED=0, which has neither the C++ classes nor the modules that import them.
WITHOUT_DISTRIBUTED = """
import sys, torch, torch._dynamo
dist = torch.distributed
dist.is_available = lambda: False
for name in ("Store", "TCPStore", "HashStore", "PrefixStore", "Work", "distributed_c10d"):
    delattr(dist, name)
sys.modules["torch.distributed.distributed_c10d"] = None
"""


def with_torch(folder, version, body="raise SystemExit('torch was imported')"):
    (package := folder / "site/torch").mkdir(parents=True)
    (package / "version.py").write_text(f"__version__ = '{version}'\n")
    (package / "__init__.py").write_text(body)
    return {"PYTHONPATH": f"{folder / 'site'}:{ROOT}"}


def assert_one_sentence(job, *words):
    assert job.code == 2 and len(job.output.splitlines()) == 1, job.output
    assert all(word in job.output for word in words), job.output


def test_the_oldest_version_is_that_of_the_package():
    (required,) = re.findall(r'"torch>=(\d+)\.(\d+)"', (ROOT / "pyproject.toml").read_text())
    assert tuple(map(int, required)) == torch_check.OLDEST


@pytest.mark.parametrize(("version", "nproc"), [("1.13.1+cu117", 1), ("2.5.0a0+872d972e41.nv24.08", 4)])
def test_an_old_torch_is_refused_without_importing_it(tmp_path, version, nproc):
    env = with_torch(tmp_path, version)
    job = run(tmp_path, "--nproc", nproc, write_script(tmp_path, ""), env=env, check=False)
    assert_one_sentence(job, version, "2.6 or later")
    assert not (tmp_path / "logs").exists()


def test_a_torch_that_cannot_be_imported_is_refused(tmp_path):
    env = with_torch(tmp_path, "2.10.0", "raise ImportError('libcudnn.so.9: cannot open shared object file')")
    job = run(tmp_path, "--nproc", 2, write_script(tmp_path, ""), env=env, check=False)
    assert_one_sentence(job, "cannot import torch", "libcudnn")


def test_of_several_launchers_only_the_first_says_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = with_torch(tmp_path, "2.1.2") | {
        "WORLD_SIZE": "3",
        "LOCAL_WORLD_SIZE": "3",
        "MASTER_PORT": str(port),
    }
    script = write_script(tmp_path, "")
    with ExitStack() as stack:
        each = (env | {"RANK": rank, "LOCAL_RANK": rank} for rank in "012")
        jobs = [stack.enter_context(started(tmp_path, script, env=own)) for own in each]
        first, *others = (job.wait() for job in jobs)
    assert_one_sentence(first, "2.1.2")
    assert [(job.code, job.output) for job in others] == [(2, "")] * 2


@pytest.mark.slow
def test_without_torch_distributed_only_one_observed_rank_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_DISTRIBUTED)
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    script = write_script(tmp_path, "import torch; torch.ones(1, requires_grad=True).sum().backward()")
    assert_one_sentence(run(tmp_path, "--nproc", 2, script, env=env, check=False), "--nproc 1 --observe")
    alone = run(tmp_path, "--log-dir", "refused", script, env=env, check=False)
    assert alone.code == 2 and alone.output.count("built without") == 1 and "Traceback" not in alone.output
    assert len(run(tmp_path, "--observe", script, env=env).steps()) == 1
