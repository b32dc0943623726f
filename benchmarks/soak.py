"""Keeps the real dmon open beside a made-up live job, and prints its memory as time passes.

python -m benchmarks.soak [--minutes 30]
"""

import argparse
import tempfile
import time
from itertools import cycle
from pathlib import Path

import psutil

from benchmarks.made_up import live_job, write_history
from benchmarks.programs import DMON, keep_bytecode, on_screen

RANKS, HISTORY, STEP_S = 8, 20_000, 0.1
# Each view is opened in turn, for this long.
VIEWS, VIEW_S = "23451", 6.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds = parser.parse_args().minutes * 60
    keep_bytecode()
    with tempfile.TemporaryDirectory() as scratch:
        write_history(folder := Path(scratch, "soak"), RANKS, HISTORY, STEP_S, beats=True)
        with live_job(folder, RANKS, HISTORY, STEP_S) as written, on_screen(DMON, folder) as screen:
            screen.wait_until(lambda: screen.step > HISTORY and "node0000" in screen.text)
            process, began = psutil.Process(screen.child.pid), time.monotonic()
            print("minutes  resident MB  threads  open files  CPU s  step shown  step written")
            for key in cycle(VIEWS):
                screen.child.send(key)
                screen.watch(VIEW_S)
                if key == VIEWS[-1]:
                    elapsed = time.monotonic() - began
                    print(
                        f"{elapsed / 60:7.1f} {process.memory_info().rss / 1e6:12.1f}",
                        f"{process.num_threads():8} {process.num_fds():11} {screen.cost.cpu_s:6.1f}",
                        f"{screen.step:11} {HISTORY + len(written):13}",
                        flush=True,
                    )
                    if elapsed >= seconds:
                        break


if __name__ == "__main__":
    main()
