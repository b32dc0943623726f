"""Provides the store that a script's own `init_process_group` looks for."""

import os
from typing import Any

import torch.distributed as dist

from harness.patching import Function, around
from harness.rank_info import RankInfo

_servers: list[object] = []


def install(rank: RankInfo) -> None:
    if dist.is_available() and rank.launcher is None:
        around(dist.distributed_c10d, "init_process_group", dist)(_init_alone)
    elif dist.is_available() and rank.rank == 0:
        from harness.store import LOOPBACK, server

        # torch would listen on every interface, but it joins a server that its process already has.
        if os.environ["MASTER_ADDR"] == LOOPBACK:
            _servers.append(server.serve(LOOPBACK, int(os.environ["MASTER_PORT"])))


def _init_alone(
    original: Function, backend: Any = None, init_method: Any = None, *args: Any, **kw: Any
) -> Any:
    """One rank has no variables for `env://` to read, so its store is in memory."""
    has_variables = "MASTER_PORT" in os.environ and ("RANK" in os.environ or "rank" in kw)
    is_alone = kw.get("world_size", 1) in (1, -1) and not args and kw.get("store") is None
    if init_method in (None, "env://") and is_alone and not has_variables:
        return original(backend, **kw | {"store": dist.HashStore(), "rank": 0, "world_size": 1})
    return original(backend, init_method, *args, **kw)
