"""What `harness.log` with 8 scalars costs the training thread, beside torch's SummaryWriter.

Run `python benchmarks/harness_log.py`; it needs the tensorboard package. Both run in one real job, in
turns, timed by the training thread's own CPU clock so that a busy machine does not move the ratio.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

import harness

TARGET = 0.1
ROUNDS = 15
CALLS = 200
NAMES = [f"metric_{number}" for number in range(8)]


def seconds_per_call(call: Callable[[int], None]) -> float:
    began = time.thread_time()
    for step in range(CALLS):
        call(step)
    return (time.thread_time() - began) / CALLS


def compare(kind: str, value: object, folder: str) -> bool:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(folder)
    values = dict.fromkeys(NAMES, value)

    def with_harness(step: int) -> None:
        harness.log(step=None, **values)

    def with_writer(step: int) -> None:
        for name, reading in values.items():
            writer.add_scalar(name, reading, step)

    rounds = [(seconds_per_call(with_harness), seconds_per_call(with_writer)) for _ in range(ROUNDS)]
    writer.close()
    ours, theirs = (median(column) for column in zip(*rounds, strict=True))
    print(
        f"8 {kind}: harness.log {ours * 1e6:.1f} µs, SummaryWriter {theirs * 1e6:.1f} µs, "
        f"ratio {ours / theirs:.3f} (target {TARGET})"
    )
    return bool(ours / theirs <= TARGET)


def main() -> int:
    if len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as folder:
            job = [sys.executable, "-m", "harness", "--nproc", "1", "--log-dir", folder, __file__, folder]
            return subprocess.run(job).returncode
    import torch

    met = [compare("floats", 0.5, sys.argv[1]), compare("tensors", torch.tensor(0.5), sys.argv[1])]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
