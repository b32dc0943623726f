"""The bytes that a rank logs with `--log-every 100`, from a real job on two simulated GPUs.

Steps and heartbeats count as they came. GPU readings and profiles are too rare for a job this short, so the
largest of each counts once in its interval.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import figures
from harness.observe.profile.probe import LONGEST_THINNED_S

ROOT = Path(__file__).parents[1]
RANK_SECONDS, TARGET_GB = 4096 * 7 * 86_400, 20
STEPS = 200
# What a rank writes once, at its start and before its end, lies within this time of them.
EDGE_S = 10.0
# A week's step numbers and output lengths have this many more digits than this job's.
MORE_DIGITS = {"step": 3, "beat": 7, "gpu": 0, "profile": 3}


def measure(scratch: Path, scale: float) -> None:
    harness = [sys.executable, "-m", "harness", "--name=run", "--log-every=100"]
    script = [str(ROOT / "examples/faults.py"), "--device=cuda", "--step-seconds=1", "--vram-gib=60"]
    subprocess.run(
        [sys.executable, "-m", "tests.simgpu", "2", *harness, *script, f"--steps={STEPS}"],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        check=True,
    )
    rates = _bytes_per_s(scratch / "logs/run/rank1.jsonl")
    figures.note("bytes a rank-second: " + ", ".join(f"{kind} {rate:.2f}" for kind, rate in rates.items()))
    figures.at_most("a week of 4,096 ranks", sum(rates.values()) * RANK_SECONDS / 1e9, TARGET_GB, " GB")


def _bytes_per_s(log: Path) -> dict[str, float]:
    records = [json.loads(line) | {"size": len(line) + 1} for line in log.read_bytes().splitlines()]
    began = next(record["first_step_at"] for record in records if "first_step_at" in record)
    sizes: defaultdict[str, list[int]] = defaultdict(list)
    beat_times = []
    for record in records:
        kind = record["event"]
        if kind == "beat" and not began + EDGE_S < record["time"] < records[-1]["time"] - EDGE_S:
            continue
        beat_times += [record["time"]] * (kind == "beat")
        sizes[kind].append(record["size"] + MORE_DIGITS.get(kind, 0))
    return {
        "step": sum(sizes["step"]) / STEPS,
        "beat": sum(sizes["beat"][1:]) / (beat_times[-1] - beat_times[0]),
        "gpu": max(sizes["gpu"][1:]) / records[0]["gpu_every_s"],
        "profile": max(sizes["profile"]) / LONGEST_THINNED_S,
    }
