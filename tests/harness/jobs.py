"""Runs real jobs under the harness, and reads what they logged."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
HARNESS = [sys.executable, "-m", "harness"]
# Launchers that listen on every interface get a network with nothing else in it.
PRIVATE = ["unshare", "--net", "sh", "-c", 'PATH=$PATH:/sbin; ip link set lo up && exec "$@"', "sh"]
# Long enough for a machine that is busy with other work.
TIMEOUT_S = 300


@dataclass
class Job:
    """A job that works in `folder`, with its logs in `folder/logs` and its console in a file."""

    folder: Path
    process: subprocess.Popen | None = None
    console: Path | None = None

    @property
    def code(self):
        return self.process.returncode

    @property
    def output(self):
        return self.console.read_text(errors="replace")

    @property
    def run_dir(self):
        (run_dir,) = self.folder.glob("logs/[!.]*")
        return run_dir

    def records(self, rank=0, event=None):
        return self._read(f"rank{rank}.jsonl", event)

    def node_records(self, event=None):
        return self._read("node-*.jsonl", event)

    def steps(self, rank=0):
        return self.records(rank, "step")

    def out(self, rank=0):
        return (self.run_dir / f"rank{rank}.out").read_text(errors="replace")

    def wait(self):
        self.process.wait(TIMEOUT_S)
        return self

    def until(self, condition):
        """Wait for something that must come about while the job runs."""
        wait_until(lambda: self.process.poll() is not None or condition())
        assert condition(), self.output

    def _read(self, pattern, event):
        records = [r for path in sorted(self.folder.glob(f"logs/*/{pattern}")) for r in read_records(path)]
        return [record for record in records if event in (None, record["event"])]


def read_records(path):
    """The whole lines of a log, which must be strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_bytes().split(b"\n")[:-1]]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def write_script(folder, source, name="train.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def environment(**extra):
    """This process's variables, without those of a cluster job that the tests may be running in."""
    outer = ("SLURM_", "OMPI_", "PMI", "DMON_", "MASTER_", "TORCHELASTIC_", "RANK", "WORLD_SIZE", "LOCAL_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    return kept | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | extra


@contextmanager
def started(folder, *args, command=HARNESS, env=None):
    """`command ARGS`, running in `folder`. It is ended on the way out."""
    console = folder / f"console-{time.monotonic_ns()}.txt"
    with console.open("wb") as sink:
        process = subprocess.Popen(
            [str(word) for word in (*command, *args)],
            cwd=folder,
            env=environment(**(env or {})),
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Job(folder, process, console)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def run(folder, *args, check=True, command=HARNESS, env=None):
    """Run `python -m harness ARGS` in `folder` to its end."""
    with started(folder, *args, command=command, env=env) as job:
        job.wait()
    assert not check or job.code == 0, job.output
    return job
