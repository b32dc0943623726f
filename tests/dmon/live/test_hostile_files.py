"""A live monitor beside files that no job should write, in a process with capped memory and CPU time."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from tests import logs

# Prints the run once it has the step that is appended while it watches, and then what a fresh read gives.
WATCH = """
import json, pathlib, queue, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from dmon import catalog
from dmon.live.monitor import Monitor, ViewRequest

log, line = pathlib.Path(sys.argv[1]), sys.argv[2]
query, posted = catalog.Query((log.parent,)), queue.SimpleQueue()
monitor = Monitor(query)
monitor.request(ViewRequest(listing=True, output=True))
monitor.start(posted.put)

def run_at(step):
    while True:
        if isinstance(update := posted.get(), Exception):
            raise update
        if update.loading is None and not update.unlisted and update.run and update.run.step == step:
            return update

run_at(30)
with log.open("a") as file:
    file.write(line)
live = run_at(31)
fresh = next(catalog.read_runs(query)).snapshot(0)
said = [live.message or "", *(notice for each in live.listing for notice in each.run.notices)]
losses = [run.loss.mean.tolist() for run in (live.run, fresh)]
print(json.dumps([*losses, len(live.run.ranks), " ".join(said)]))
"""


class Job:
    def __init__(self, folder, kind):
        self.folder, self.is_text = folder, kind == "text"
        self.log = folder / ("train.log" if self.is_text else "rank0.jsonl")
        self.log.write_text(("" if self.is_text else json.dumps(logs.start(0, 1)) + "\n") + self.steps(1, 20))

    def steps(self, first, last):
        line = "step {0} | loss {0}.5\n"
        if not self.is_text:
            line = '{{"event": "step", "time": 17900000{0:02}, "step": {0}, "loss": {0}.5}}\n'
        return "".join(map(line.format, range(first, last + 1)))

    def append(self, *pieces):
        with self.log.open("a") as file:
            file.writelines(pieces)

    def outlasts_it(self):
        """Returns what the monitor had to say."""
        self.append(self.steps(21, 30))
        done = subprocess.run(
            [sys.executable, "-c", WATCH, self.log, self.steps(31, 31)],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        live, fresh, ranks, said = json.loads(done.stdout)
        assert live == fresh == [step + 0.5 for step in range(1, 32)]
        assert ranks == 1
        return said


@pytest.fixture(params=["harness", "text"])
def job(request, tmp_path):
    job = Job(tmp_path, request.param)
    yield job
    job.log.unlink()


def test_symlink_loops_and_fifos(job):
    (job.folder / "again").symlink_to(job.folder)
    (job.folder / "rank1.jsonl").symlink_to("rank1.jsonl")
    (job.folder / "endless.log").symlink_to("/dev/zero")
    for name in ("rank2.jsonl", "rank0.out", "train.err"):
        os.mkfifo(job.folder / name)
    job.outlasts_it()


def test_a_hundred_thousand_unrelated_files(tmp_path):
    job = Job(tmp_path, "harness")
    (data := tmp_path / "data").mkdir()
    # Links, which cost the file system far less than files. A file can have only so many.
    for number in range(100_000):
        if number % 10_000 == 0:
            (original := data / f"{number}.jpg").touch()
        else:
            os.link(original, f"{data}/{number}.{'txt' if number % 2 else 'jpg'}")
    assert "Name the log itself" in job.outlasts_it()


def test_a_line_of_a_hundred_megabytes(job):
    job.append(*["loss 1.5 " * 111_112] * 100, "\n")
    job.outlasts_it()


def test_deeply_nested_json(job):
    nested = '{"event": "step", "a": ' + "[" * 100_000 + "]" * 100_000 + "}\n"
    (job.folder / "trainer_state.json").write_text('{"log_history": ' + "[" * 100_000 + "]" * 100_000 + "}")
    (job.folder / "metrics.jsonl").write_text('{"a": ' * 20_000 + "1" + "}" * 20_000 + "\n")
    job.append(nested)
    job.outlasts_it()


@pytest.mark.parametrize("filling", [b"\n", b"\0"], ids=["of newlines", "of NULs"])
def test_a_gzip_bomb(job, filling):
    bomb = gzip.compress(filling * (16 << 20)) * 256
    (job.folder / ("old.log.gz" if job.is_text else "rank0.out.gz")).write_bytes(bomb)
    job.outlasts_it()


def test_a_rank_number_of_a_trillion(job):
    rank = 10**12
    logs.append(job.folder / f"rank{rank}.jsonl", logs.start(rank, rank + 1))
    if job.is_text:
        job.append(f"[rank{rank}]: rank {rank} of {rank + 1} is up, world_size={rank + 1}\n")
    else:
        logs.append(job.log, logs.start(rank, 2), logs.start(0, rank))
    job.outlasts_it()
