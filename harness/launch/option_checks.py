"""Finds options that do not fit the way in which the job was started.

One that describes another job than the one that would run is refused. One that is only needless, as in a
batch script that serves any number of nodes, gets a line.
"""

import socket
from collections.abc import Iterator
from contextlib import suppress

from harness.errors import Refusal
from harness.launch.environment import LauncherEnv
from harness.launch.options import Options

# By default, from the SIGTERM that each of these passes on to its SIGKILL.
OUTER_GRACE_S = {"torchrun": 30, "deepspeed": 30, "composer": 30}


def refuse_contradictions(options: Options, own: LauncherEnv) -> None:
    """All of a job's launchers see the same here, so none is left waiting for another."""
    if options.nnodes is not None and own.nodes not in (None, options.nnodes):
        raise Refusal(f"--nnodes says {options.nnodes}, but {_starter(own)} uses {own.nodes}. Leave it out.")
    # Without --nnodes, each host that runs this command would train a model of its own.
    is_by_hand = own.outer is None and options.nnodes is None
    if is_by_hand and options.master_addr and not _is_this_host(options.master_addr):
        raise Refusal(
            f"--master-addr {options.master_addr} is not this host, where the whole job would run. "
            "For a job on several hosts, give --nnodes and --node-rank too. Otherwise leave it out."
        )


def remarks(options: Options, own: LauncherEnv, ranks: int) -> Iterator[str]:
    """One line for each option that has no effect, or less than it says."""
    if own.outer and options.nnodes is not None and own.nodes is None:
        yield f"--nnodes is not used, since {_starter(own)} numbers the ranks"
    if own.outer and options.node_rank is not None:
        yield f"--node-rank is not used, since {_starter(own)} numbers the nodes"
    if options.master_addr and own.local_size == own.size:
        yield "--master-addr is not used, since the whole job runs on this host"
    if options.master_port and own.size == 1:
        yield "--master-port is not used, since the whole job runs on this host and takes a free port"
    if ranks % (options.ranks_per_batch or 1):
        yield f"--ranks-per-batch does not divide the job's {ranks} ranks, so the last batch has fewer"
    limit = OUTER_GRACE_S.get(own.outer or "")
    if limit is not None and options.grace > limit:
        yield f"--grace may be cut short: by default {own.outer} sends SIGKILL {limit} s after a SIGTERM"


def _starter(own: LauncherEnv) -> str:
    return own.outer if own.outer and own.outer != "env" else "the job's launcher"


def _is_this_host(name: str) -> bool:
    """Only a host's own addresses can be bound, and that sends nothing."""
    if name.partition(".")[0] == socket.gethostname().partition(".")[0]:
        return True
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return True
    return False
