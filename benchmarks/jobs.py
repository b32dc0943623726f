"""The screen of `dmon jobs` with 500 jobs, whose logs lie in one folder. Stand-ins answer for Slurm."""

import os
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.figures import at_most, note
from benchmarks.programs import DMON, on_screen

JOBS, STEPS, FIRST_ID = 500, 2000, 480_000
WATCH_S = 30.0


def measure(scratch: Path, scale: float) -> None:
    """Half of the jobs run. Only the accounting knows the others, and it does not tell their logs."""
    count, now = max(int(JOBS * scale), 2), int(time.time())
    (scratch / "logs").mkdir()
    queue, accounting = [], []
    for job_id in range(FIRST_ID, FIRST_ID + count):
        log = scratch / f"logs/train-{job_id}.out"
        steps = (
            f"step {n}/{2 * STEPS} | loss {2 + 9 / n**0.5:.4f} | 41.2k tok/s\n" for n in range(1, STEPS + 1)
        )
        log.write_text("".join(steps))
        if job_id % 2:
            times = f"{now - 99}|{now - 90}|{now + 9000}|2:30:00"
            queue.append(
                f"{job_id}|{job_id}|RUNNING|None|{times}|0|1|n1|n1|0|{scratch}|{log}|{log}|(null)|train|"
            )
        else:
            accounting.append(
                f"{job_id}|{job_id}|TIMEOUT|0:0|{now - 99}|{now - 90}|{now}|me|n1|{scratch}|train|"
            )
    (programs := scratch / "bin").mkdir()
    for name, lines in (("squeue", queue), ("sacct", accounting)):
        (programs / f"{name}.txt").write_text("\n".join(lines).replace("|", "\x1f") + "\n")
        (programs / name).write_text(f"#!/bin/sh\nexec /bin/cat {programs / name}.txt\n")
        (programs / name).chmod(0o755)
    with patch.dict(os.environ, PATH=str(programs)), on_screen(DMON, "jobs") as screen:
        screen.wait_until(lambda: f"/{count:,} " in screen.text)
        at_most(f"rows of {count} jobs on the screen", screen.last_came - screen.began, 2, " s")
        screen.wait_until(lambda: "reading" not in screen.line(0))
        assert f"{count // 2} stopped" in screen.line(0), screen.text
        note(f"all logs read after {screen.last_came - screen.began:.1f} s: {screen.cost}")
        before = screen.cpu_s
        screen.watch(WATCH_S)
        note(f"then {(screen.cpu_s - before) / WATCH_S:.0%} of a core, {screen.cost.peak_mb:.0f} MB at most")
