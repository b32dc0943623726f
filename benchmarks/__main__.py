"""Measures dmon against its targets, on made-up logs. docs/performance.md gives the method.

python -m benchmarks [ROW ...] [--scale 0.1]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    against_tensorboard,
    at_rest,
    disk,
    figures,
    formats,
    jobs,
    joining,
    live,
    python_start,
    stacks,
    structured_files,
)
from benchmarks.made_up import write_history
from benchmarks.programs import DMON, keep_bytecode, on_screen, run_to_end

Row = Callable[[Path, float], None]


def script(name: str) -> Row:
    def run(scratch: Path, scale: float) -> None:
        if subprocess.run([sys.executable, Path(__file__).with_name(name)], cwd=scratch).returncode:
            figures.missed.append(name)

    return run


ROWS: dict[str, Row] = {
    "tensorboard": against_tensorboard.measure,
    "tags": structured_files.many_tags,
    "trainer-state": structured_files.trainer_state,
    "status": at_rest.large_job,
    "ten-times": at_rest.ten_times,
    "ceiling": at_rest.ceiling,
    "first-frame": at_rest.first_frame,
    "live-8": live.few_ranks,
    "live-4096": live.many_ranks,
    "idle": live.idle,
    "jobs": jobs.measure,
    "stacks": stacks.measure,
    "joining": joining.measure,
    "formats": formats.measure,
    "disk": disk.measure,
    "harness-log": script("harness_log.py"),
    "sampling": script("sampling.py"),
    "python-start": python_start.measure,
    "harness-cost": script("harness_cost.py"),
}


def compile_everything() -> None:
    """Runs each program once, so that no figure includes compiling it."""
    keep_bytecode()
    run_to_end(sys.executable, "-m", "compileall", "-q", Path(__file__).parents[1] / "parsers")
    with tempfile.TemporaryDirectory() as scratch:
        write_history(folder := Path(scratch, "job"), 2, 10)
        run_to_end(DMON, "status", folder)
        with on_screen(DMON, folder) as screen:
            screen.wait_until(lambda: screen.step)
            screen.watch(1)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the logs; the targets are for 1")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row named {min(unknown)}")
    compile_everything()
    for name in options.rows or ROWS:
        print(f"{name} (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            ROWS[name](Path(scratch), options.scale)
    print(f"Missed: {'; '.join(figures.missed)}." if figures.missed else "Every target holds.")
    return bool(figures.missed)


if __name__ == "__main__":
    sys.exit(main())
