"""Runs a script in ranks that `warm.py` forks, and reads what they left."""

import itertools
import json
import os
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.harness.jobs import ROOT, environment, read_records, wait_until, write_script

HERE = Path(__file__).parent


@dataclass
class Run:
    """A job of forked ranks. `code` is None until it is seen to have ended."""

    folder: Path
    pids: list[int]
    warm: subprocess.Popen
    code: int | None = None

    @property
    def ranks(self):
        return len(self.pids)

    @property
    def run_dir(self):
        return self.folder / "logs/run"

    def has_ended(self):
        if self.code is None and select.select([self.warm.stdout], [], [], 0)[0]:
            self.wait()
        return self.code is not None

    def wait(self):
        if self.code is None:
            self.code = int(self.warm.stdout.readline())
        return self

    def until(self, condition):
        """Wait for something that must come about while the job runs, and return it."""
        result = wait_until(lambda: condition() or self.has_ended())
        if self.code is not None:
            result = condition()
        assert result, self.output
        return result

    def kill(self):
        if not self.has_ended():
            for pid in self.pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.wait()

    def out(self, rank=0):
        path = self.run_dir / f"rank{rank}.out"
        return path.read_text() if path.exists() else ""

    @property
    def output(self):
        return "\n".join(self.out(rank) for rank in range(self.ranks))

    def records(self, rank, event):
        path = self.run_dir / f"rank{rank}.jsonl"
        return [r for r in read_records(path) if r["event"] == event] if path.exists() else []

    def column(self, name, rank=0):
        return [step.get(name) for step in self.records(rank, "step")]

    def info(self, rank=0):
        return {name: value for record in self.records(rank, "info") for name, value in record.items()}

    def result(self, rank=0):
        """What the script passed to `report`."""
        return torch.load(self.folder / f"result{rank}.bin", weights_only=False)

    def results(self):
        return [self.result(rank) for rank in range(self.ranks)]

    def assert_weights(self, expected=None, tolerance=1e-5):
        """All ranks hold the same weights, and they are those of the `expected` run."""
        for result in self.results():
            torch.testing.assert_close(result["weights"], self.result()["weights"], rtol=0, atol=0)
        if expected:
            wanted = expected.result()["weights"]
            torch.testing.assert_close(self.result()["weights"], wanted, rtol=0, atol=tolerance)


@contextmanager
def warm_process(**variables):
    command = [sys.executable, "-m", "tests.harness.warm"]
    # Unbuffered, so that `select` sees every line that has not been read.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=ROOT, env=environment(**variables), **pipes) as process:
        yield process


class Trainer:
    """Runs scripts, one at a time, under the harness or as `plain` Python. Each starts with `preamble`."""

    preamble = "from toy import *\n"

    def __init__(self, warm, folder):
        self._warm = warm
        self._folders = (folder / f"job{number}" for number in itertools.count())

    def __call__(self, source, *args, check=True, **options):
        """Runs the script to its end. The options are those of `started`."""
        with self.started(source, *args, **options) as run:
            run.wait()
        if run.code and not hasattr(torch.cpu.Stream, "record_event") and "'record_event'" in run.output:
            pytest.skip("this torch cannot run FSDP2 on CPUs")
        assert not check or run.code == 0, run.output
        return run

    def script(self, folder, source):
        """Writes the script into `folder`, with the module that it imports."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "toy.py").write_text((HERE / "toy.py").read_text())
        path = write_script(folder, source)
        path.write_text(self.preamble + path.read_text())
        return path

    @contextmanager
    def started(self, source, *args, ranks=2, flags=(), plain=False, folder=None, env=None):
        """The job, running in the background. It is killed on the way out."""
        if re.search(r"torch\.jit\.(script|trace)", source) and not hasattr(torch.jit, "script"):
            pytest.skip("this torch has no TorchScript")
        folder = folder or next(self._folders)
        words = [str(word) for word in (*flags, self.script(folder, source), *args)]
        (folder / "logs/run").mkdir(parents=True, exist_ok=True)
        env = {name: str(value) for name, value in (env or {}).items()}
        request = {"folder": str(folder), "args": words, "ranks": ranks, "plain": plain, "env": env}
        self._warm.stdin.write(json.dumps(request).encode() + b"\n")
        run = Run(folder, json.loads(self._warm.stdout.readline()), self._warm)
        try:
            yield run
        finally:
            run.kill()
