"""The bytes that a rank logs with `--log-every 100`, from a real job on two simulated GPUs.

A record of each kind is as large as this job's were, and comes as often as it did here. Only the `profile`
records reach their longest interval too late for that, so the largest one counts once in that interval.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks import figures
from harness.observe.profile.probe import LONGEST_THINNED_S

ROOT = Path(__file__).parents[1]
RANK_SECONDS, TARGET_GB = 4096 * 7 * 86_400, 20
# Enough for two GPU readings after those of the start.
STEPS = 400
SETTLED_S = 15.0
# A week's step numbers and output lengths have up to this many more digits than this job's.
MORE_DIGITS = {"step": 3, "beat": 7, "gpu": 0, "profile": 3}


def measure(scratch: Path, scale: float) -> None:
    harness = [sys.executable, "-m", "harness", "--name=run", "--log-every=100"]
    script = [str(ROOT / "examples/faults.py"), "--device=cuda", "--step-seconds=1", "--vram-gib=60"]
    subprocess.run(
        [sys.executable, "-m", "tests.simgpu", "2", *harness, *script, f"--steps={STEPS}", "--batch-size=1"],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        check=True,
    )
    rates = _bytes_per_s(scratch / "logs/run/rank1.jsonl")
    figures.note(
        "bytes a rank and second: " + ", ".join(f"{kind} {rate:.2f}" for kind, rate in rates.items())
    )
    figures.at_most("a week of 4,096 ranks", sum(rates.values()) * RANK_SECONDS / 1e9, TARGET_GB, " GB")


def _bytes_per_s(log: Path) -> dict[str, float]:
    lines = [(json.loads(line), len(line)) for line in log.read_bytes().splitlines(keepends=True)]
    began = next(record["first_step_at"] for record, _ in lines if "first_step_at" in record)
    ended = lines[-1][0]["time"]
    kinds: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for record, size in lines:
        # The last heartbeats and readings before the end are written whether they are due or not.
        is_last = (
            record["event"] in ("beat", "gpu") and record is not lines[0][0] and record["time"] > ended - 15
        )
        if record["event"] in MORE_DIGITS and record["time"] > began + SETTLED_S and not is_last:
            kinds[record["event"]].append((record["time"], size + MORE_DIGITS[record["event"]]))
    rates = {"profile": max(size for _, size in kinds.pop("profile")) / LONGEST_THINNED_S}
    for kind, records in kinds.items():
        rates[kind] = (
            fmean(size for _, size in records) * (len(records) - 1) / (records[-1][0] - records[0][0])
        )
    return rates
