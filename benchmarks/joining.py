"""What it costs to find the runs of a large folder, with joining and without."""

import math
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import figures

JOBS, LINES = 2000, 500
# In a process of its own, so that nothing is cached at first.
_LIST_TWICE = """
import pathlib, sys, time
from dmon import catalog
query = catalog.Query((pathlib.Path(sys.argv[1]),), joins=sys.argv[2] == "joined")
for _ in range(2):
    began = time.process_time()
    runs = catalog.find(query).runs
    print(len(runs), time.process_time() - began)
"""


def _losses(seed: int, first: int) -> dict[int, float]:
    noise = random.Random(seed * 1000 + first)
    return {
        step: 2 + 6 * math.exp(-step / 300) + noise.gauss(0, 0.05) for step in range(first, first + LINES)
    }


def _write_log(path: Path, losses: dict[int, float]) -> None:
    lines = (f"step {step}/{2 * LINES} | loss {loss:.4f} | 41.2k tok/s\n" for step, loss in losses.items())
    path.write_text("".join(lines))


def _sweep(folder: Path, job: int) -> None:
    _write_log(folder / f"slurm-4821_{job}.out", _losses(job, 1))


def _chains(folder: Path, job: int) -> None:
    task, link = divmod(job, 2)
    _write_log(folder / f"slurm-{4821 + link}_{task}.out", _losses(task, 1 + link * LINES))


def _with_states(folder: Path, job: int) -> None:
    _write_log(folder / f"slurm-4821_{job // 2}.out", losses := _losses(job // 2, 1))
    history = ",".join(f'\n{{"loss": {loss}, "step": {step}}}' for step, loss in losses.items())
    (folder / str(job // 2)).mkdir(exist_ok=True)
    (folder / str(job // 2) / "trainer_state.json").write_text(f'{{\n"log_history": [{history}]}}')


def measure(scratch: Path, scale: float) -> None:
    writers: dict[str, Callable[[Path, int], None]] = {
        "a sweep": _sweep,
        "chains of two jobs": _chains,
        "jobs with a trainer_state.json": _with_states,
    }
    for title, write in writers.items():
        (folder := scratch / write.__name__).mkdir()
        for job in range(int(JOBS * scale)):
            write(folder, job)
        for how in ("apart", "joined"):
            printed = subprocess.check_output([sys.executable, "-c", _LIST_TWICE, folder, how], text=True)
            runs, first, _, again = map(float, printed.split())
            figures.note(f"{title}, {how}: {runs:,.0f} runs in {first:.2f} s, and again in {again:.3f} s")
