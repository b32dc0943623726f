"""What `dmon run` adds to the start of a Python process that never imports torch."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import figures
from harness.follow_settings import Settings

STARTS = 200


def measure(scratch: Path, scale: float) -> None:
    plain = dict(os.environ)
    followed = Settings(str(scratch), "stem", "suffix", "id").added_to(plain)
    # In turns, so that a change of load meets both.
    pairs = [(_start_s(plain), _start_s(followed)) for _ in range(max(int(STARTS * scale), 5))]
    without, added = median(first for first, _ in pairs), median(second - first for first, second in pairs)
    figures.note(f"a start takes {1 + added / without:.2f} times the {without * 1000:.1f} ms of a plain one")
    figures.at_most("added to a start", added * 1000, 10, " ms")


def _start_s(env: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=env, check=True)
    return time.perf_counter() - began
