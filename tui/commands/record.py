"""Write this node's GPU and host readings into a folder, beside the logs of a job that runs without
the harness.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

from dmon import words
from dmon.actions.record import GpuRecorder
from tui import arguments
from tui.text import plain

EXAMPLES = """
  srun --overlap --ntasks-per-node=1 dmon record logs/ &     in a batch script, before the job
  dmon record logs/ --every 1
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the folder that holds the job's log")
    parser.add_argument(
        "--every",
        metavar="S",
        type=arguments.positive,
        default=5.0,
        help="seconds between readings (default: 5)",
    )


def run(options: argparse.Namespace) -> int:
    recorder = GpuRecorder(options.folder)
    # Being ended with its job is how a recording ends well.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print(plain(f"Recording {words.counted(recorder.gpus, 'GPU')} to {recorder.path}."), flush=True)
    warned = False
    while True:
        try:
            recorder.record()
        except OSError as error:
            if not warned:
                print(
                    plain(f"dmon: {recorder.path} cannot be written: {error.strerror}. Still trying."),
                    file=sys.stderr,
                )
            warned = True
        time.sleep(options.every)
