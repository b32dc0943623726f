"""Faults in real jobs of three ranks: what dmon says under the harness, and what torchrun alone does.

python -m benchmarks.verdicts [--log-every N] [FAULT ...]
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from dmon import catalog
from dmon.errors import InputError

SCRIPT = Path(__file__).parents[1] / "examples/faults.py"
FAULTS = (
    "exception",
    "kill",
    "segfault",
    "sleep",
    "spin",
    "gil",
    "stop",
    "barrier",
    "slow-loader",
    "slow-compute",
    "nan",
)
# torchrun says nothing of a hang until a collective times out. NCCL's default is 600 s, and gloo's 1,800 s.
TIMEOUT_S = 70
# A step sleeps for this long and computes for a little more, so the slow rank is about 10% slower.
STEP_S, SLOWER_BY_S = 0.1, 0.012
Verdict = tuple[str, int | None]


def dmon_says(folder: Path, ended: bool) -> Verdict | None:
    with contextlib.suppress(InputError):
        run = catalog.read_one_run(catalog.Query((folder / "logs",))).snapshot(time.time())
        if run.diagnosis and (run.diagnosis.cause != "peer_lost" or ended):
            return run.diagnosis.cause, run.diagnosis.rank
        return next(
            ((alert.kind, alert.rank) for alert in run.alerts if alert.kind in ("straggler", "nan_loss")),
            None,
        )
    return None


def torchrun_says(folder: Path, ended: bool) -> Verdict | None:
    root = re.search(
        r"Root Cause.*?rank +: (\d+).*?exitcode +: (-?\d+)", (folder / "console").read_text(), re.S
    )
    return (f"exit code {root[2]}", int(root[1])) if root else None


def watch(launcher: list[str], fault: str, rank: int, says: Callable[[Path, bool], Verdict | None]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        faulty = ["--fault", fault, "--rank", rank, "--once", "began", "--seconds", SLOWER_BY_S]
        options = [*faulty, "--ddp", TIMEOUT_S, "--steps", 140, "--batch-size", 1, "--step-seconds", STEP_S]
        command = [sys.executable, "-m", *launcher, str(SCRIPT), *map(str, options)]
        with (folder / "console").open("w") as console:
            job = subprocess.Popen(command, cwd=folder, stdout=console, stderr=console)
        try:
            while (verdict := says(folder, ended := job.poll() is not None)) is None and not ended:
                time.sleep(0.25)
            seconds = time.time() - float((folder / "began").read_text())
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in psutil.Process(job.pid).children(recursive=True):
                    process.kill()
            job.kill()
            job.wait()
    if verdict is None:
        return "nothing"
    return f"{verdict[0]}, rank {verdict[1]}{'' if verdict[1] == rank else ' (wrong)'}, {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"any of: {', '.join(FAULTS)}")
    parser.add_argument("--log-every", default="1", help="the harness's option; torchrun is then left out")
    given = parser.parse_args()
    print("| Fault | Rank | dmon | torchrun's root cause |\n| --- | --- | --- | --- |")
    for fault in given.faults or FAULTS:
        rank = FAULTS.index(fault) % 3
        ours = watch(["harness", "--nproc", "3", "--log-every", given.log_every], fault, rank, dmon_says)
        static = ["--nproc-per-node", "3", "--standalone", "--local-addr", "127.0.0.1"]
        is_thinned = given.log_every != "1"
        theirs = "" if is_thinned else watch(["torch.distributed.run", *static], fault, rank, torchrun_says)
        print(f"| {fault} | {rank} | {ours} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
