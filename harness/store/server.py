"""Starts torch's TCPStore, and connects to it."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from harness.store import LOOPBACK

# The launcher ends a rank whose peer has died, so waiting for a live one needs no tight limit.
RANK_TIMEOUT = timedelta(days=1)


def serve(host: str, port: int, timeout: timedelta = RANK_TIMEOUT) -> "dist.TCPStore":
    """Port 0 is any free one. A later `TCPStore` of this process on the same port shares the server."""
    if host != LOOPBACK:
        return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False)
    # Left to itself, the store listens on every interface whatever its host is.
    listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8",  # Before that, only the older server takes a socket.
    )
