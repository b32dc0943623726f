import itertools
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.harness.jobs import ROOT, environment, read_records, write_script

HERE = Path(__file__).parent


@dataclass
class Run:
    folder: Path
    ranks: int
    code: int

    def out(self, rank=0):
        return (self.folder / f"logs/run/rank{rank}.out").read_text()

    @property
    def output(self):
        return "\n".join(self.out(rank) for rank in range(self.ranks))

    def records(self, rank, event):
        return [r for r in read_records(self.folder / f"logs/run/rank{rank}.jsonl") if r["event"] == event]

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


@pytest.fixture(scope="session")
def warm_process():
    command = [sys.executable, "-m", "tests.harness.warm"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment(CUDA_VISIBLE_DEVICES=""), **pipes) as process:
        yield process


@pytest.fixture
def train(warm_process, tmp_path):
    """Runs a script, which starts with `from toy import *`, under the harness or as `plain` Python."""
    numbers = itertools.count()

    def train(source, *args, ranks=2, flags=(), plain=False, check=True, folder=None):
        folder = folder or tmp_path / f"job{next(numbers)}"
        (folder / "logs/run").mkdir(parents=True, exist_ok=True)
        (folder / "toy.py").write_text((HERE / "toy.py").read_text())
        path = write_script(folder, source)
        path.write_text("from toy import *\n" + path.read_text())
        words = [str(word) for word in (*flags, path, *args)]
        request = {"folder": str(folder), "args": words, "ranks": ranks, "plain": plain}
        print(json.dumps(request), file=warm_process.stdin, flush=True)
        run = Run(folder, ranks, int(warm_process.stdout.readline()))
        assert not check or run.code == 0, run.output
        return run

    return train


@pytest.fixture
def compare(train):
    """Ranks at batch 4 must train the model, and log the losses, of one process at the global batch."""

    def compare(source, ranks=2, split=None):
        alone = train(source, split or 4 * ranks, ranks=1, plain=True)
        together = train(source, split or 4, ranks=ranks, flags=["--split-batch"] if split else [])
        together.assert_weights(alone)
        if (losses := alone.result().get("losses")) is not None:
            logged = torch.tensor([together.column("loss", rank) for rank in range(ranks)])
            assert logged.mean(dim=0).tolist() == pytest.approx(losses, rel=1e-4)
            assert together.column("step") == list(range(1, len(losses) + 1))
        return together

    return compare
