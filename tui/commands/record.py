"""Log this node's GPU and host readings into the log folder of a job that runs without the harness."""

import argparse
import signal
import sys
import time
from pathlib import Path

from dmon import words
from dmon.actions.record import GpuRecorder
from tui.commands._arguments import positive
from tui.text.escapes import plain, warn

EXAMPLES = """
  srun --overlap --ntasks-per-node=1 dmon record logs/ &     in a batch script, before the job
  dmon record logs/ --every 1
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the folder that holds the job's log")
    every = "seconds between readings (default: 5)"
    parser.add_argument("--every", metavar="S", type=positive, default=5.0, help=every)


def run(options: argparse.Namespace) -> None:
    recorder = GpuRecorder(options.folder)
    # Slurm ends a recording with SIGTERM when the job ends, which is no failure.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print(plain(f"Recording {words.counted(recorder.gpus, 'GPU')} to {recorder.path}."), flush=True)
    warned = False
    while True:
        try:
            recorder.record()
        except OSError as error:
            if not warned:
                warn(f"{recorder.path} cannot be written: {error.strerror}. Still trying.")
            warned = True
        time.sleep(options.every)
