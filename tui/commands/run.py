"""Run any launch command unchanged, and log each process that trains under it as a rank."""

import argparse
import os
from pathlib import Path

from dmon.errors import InputError
from harness.follow import command
from tui.text.escapes import warn

EXAMPLES = """
  dmon run torchrun --nproc-per-node 8 train.py
  srun dmon run --name llama-1b python train.py
  dmon run --log-dir /scratch/logs -- bash finetune.sh
"""
# As a shell gives them.
CANNOT_EXECUTE, NOT_FOUND = 126, 127


def add_arguments(parser: argparse.ArgumentParser) -> None:
    log_dir, name = os.environ.get("DMON_LOG_DIR") or "logs", os.environ.get("DMON_RUN") or None
    where = "where run folders go (also DMON_LOG_DIR; default: logs)"
    called = "the run's name; the same name continues a run (also DMON_RUN)"
    parser.add_argument("--log-dir", metavar="DIR", type=Path, default=log_dir, help=where)
    parser.add_argument("--name", metavar="RUN", default=name, help=called)
    stop = "stop before an update that is not finite, and find its origin"
    parser.add_argument("--stop-on-nan", action="store_true", help=stop)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND…", help="the launch line")


def run(options: argparse.Namespace) -> int:
    if not (words := options.command[options.command[:1] == ["--"] :]):
        raise InputError("dmon run needs a command, as in `dmon run python train.py`.")
    if options.name is not None and ("/" in options.name or options.name in ("", ".", "..")):
        raise InputError(f"{options.name!r} cannot name a folder. --log-dir takes the path.")
    try:
        command.run(words, options.log_dir.expanduser().absolute(), options.name, options.stop_on_nan)
    except OSError as error:
        hint = f" Try `dmon run python {words[0]}`." if words[0].endswith(".py") else ""
        warn(f"cannot run {words[0]}: {error.strerror}.{hint}")
        return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE
