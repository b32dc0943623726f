"""The command line of `python -m harness`."""

import argparse
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from harness import run_names
from harness.rank_config import RankConfig

# Slurm's default KillWait: after that long it sends SIGKILL, so a longer default would promise too much.
DEFAULT_GRACE_S = 30.0
# Ranks on a cold shared disk can take minutes to import torch.
DEFAULT_JOIN_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class Options:
    """The parsed command line. The parser below describes each option."""

    script: str
    args: tuple[str, ...] = ()
    is_module: bool = False
    nproc: int | None = None
    nnodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    join_timeout: float = DEFAULT_JOIN_TIMEOUT_S
    log_dir: Path = Path("logs")
    name: str | None = None
    observe: bool = False
    split_batch: bool = False
    script_kind: str | None = None
    shard: Sequence[str] = ()
    no_shard: Sequence[str] = ()
    allow_same_batches: bool = False
    ranks_per_batch: int | None = None
    seed: int | None = None
    total_steps: int | None = None
    log_every: int = 1
    stop_on_nan: bool = False
    max_restarts: int = 0
    hang_timeout: float | None = None
    grace: float = DEFAULT_GRACE_S

    def for_ranks(self) -> dict[str, Any]:
        """The options that are also fields of RankConfig."""
        return {each.name: vars(self)[each.name] for each in fields(RankConfig) if each.name in vars(self)}


def parse(argv: Sequence[str]) -> Options:
    parser = _parser()
    given = vars(parser.parse_args(argv))
    module, rest, local_rank = given.pop("module"), given.pop("command"), given.pop("local_rank")
    command = [*(module or []), *rest]
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("name the script to run, as in: python -m harness --nproc 2 train.py")
    if module is None and not Path(command[0]).exists():
        parser.error(f"cannot open {command[0]}: no such file")
    for name in ("split_batch", "script_kind", "shard", "no_shard", "allow_same_batches"):
        if given["observe"] and given[name]:
            flag = "--" + name.replace("_", "-")
            parser.error(f"--observe changes nothing in the script, so it cannot go with {flag}")
    if both := set(given["shard"]) & set(given["no_shard"]):
        parser.error(f"{min(both)} is given to both --shard and --no-shard")
    # The deepspeed launcher puts this flag first, and a script written for that launcher expects it.
    passed_on = [] if local_rank is None else [f"--local_rank={local_rank}"]
    return Options(script=command[0], args=(*passed_on, *command[1:]), is_module=module is not None, **given)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m harness",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARG ...]",
        description="Run a training script on one or many ranks, and log it for dmon. "
        "Everything after the script belongs to the script.",
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)

    add = parser.add_argument_group("ranks").add_argument
    add("--nproc", type=_count, metavar="N", help="ranks on this node (default: the visible GPUs, else 1)")
    add("--nnodes", type=_count, metavar="N", help="hosts that run this same command (srun knows it)")
    add("--node-rank", type=_index, metavar="I", help="this host's number, from 0")
    add("--master-addr", metavar="HOST", help="the host of node 0 (also MASTER_ADDR)")
    add("--master-port", type=_port, metavar="PORT", help="a free port on that host (also MASTER_PORT)")
    add("--join-timeout", type=_seconds, metavar="S", default=DEFAULT_JOIN_TIMEOUT_S,
        help="how long to wait for the other ranks at the start (default: %(default).0f)")  # fmt: skip

    add = parser.add_argument_group("logs").add_argument
    add("--log-dir", type=_folder, metavar="DIR", default=os.environ.get("DMON_LOG_DIR") or "logs",
        help="where run folders go (also DMON_LOG_DIR; default: logs)")  # fmt: skip
    add("--name", type=_run_name, metavar="RUN", default=os.environ.get("DMON_RUN") or None,
        help="the run's name; the same name continues a run (also DMON_RUN)")  # fmt: skip
    add("--total-steps", type=_count, metavar="N", help="the planned optimizer steps, for the ETA")
    add("--log-every", type=_count, metavar="N", default=1, help="keep one record in N, for a smaller log")

    add = parser.add_argument_group("training").add_argument
    add("--observe", action="store_true", help="log only; change nothing in the script's behaviour")
    add("--split-batch", action="store_true", help="the script's batch size is the global one")
    add("--ranks-per-batch", type=_count, metavar="N", help="each N neighbouring ranks share one batch")
    add("--seed", type=_index, metavar="N", help="the seed that all ranks start from")

    add = parser.add_argument_group("where the harness guesses wrongly").add_argument
    add("--script-kind", choices=("single", "ranked", "distributed"),
        help="it knows nothing of ranks; it uses its rank; it also opens its own process group")  # fmt: skip
    add("--shard", type=_line, metavar="FILE:LINE", action="append", default=[],
        help="the loader that this line reads or measures trains: give each rank a shard")  # fmt: skip
    add("--no-shard", type=_line, metavar="FILE:LINE", action="append", default=[],
        help="leave the loader that this line reads or measures as it is")  # fmt: skip
    add("--allow-same-batches", action="store_true", help="go on when all ranks train on the same data")

    add = parser.add_argument_group("failures and signals").add_argument
    add(
        "--stop-on-nan",
        action="store_true",
        help="stop before an update that is not finite, and find its origin",
    )
    add("--max-restarts", type=_index, metavar="K", default=0, help="restart a failed job up to K times")
    add("--hang-timeout", type=_seconds, metavar="S", help="end an attempt after S s without progress")
    add("--grace", type=_seconds, metavar="S", default=DEFAULT_GRACE_S,
        help="the time to checkpoint after a signal (default: %(default).0f)")  # fmt: skip
    return parser


def _whole(text: str, lowest: int, highest: float = math.inf) -> int:
    if not text.isdecimal() or not lowest <= int(text) <= highest:
        span = f"{lowest} or more" if highest == math.inf else f"{lowest} to {highest}"
        raise argparse.ArgumentTypeError(f"needs a whole number, {span}, not {text!r}")
    return int(text)


_count, _index = partial(_whole, lowest=1), partial(_whole, lowest=0)
_port = partial(_whole, lowest=1, highest=65535)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number of seconds above 0, not {text!r}")


def _line(text: str) -> str:
    file, _, number = text.rpartition(":")
    if not (file and number.isdecimal()):
        raise argparse.ArgumentTypeError(f"needs a line of the script, such as train.py:12, not {text!r}")
    return f"{Path(file).name}:{int(number)}"


def _folder(text: str) -> Path:
    """Absolute, because the script may change its working directory."""
    return Path(text).expanduser().absolute()


def _run_name(text: str) -> str:
    if not run_names.is_valid(text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot name a folder; --log-dir takes the path")
    return text
