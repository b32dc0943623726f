import os
import socket
import subprocess
import sys
import traceback

from harness import context, options, script
from harness.log import Log
from harness.placement import Placement

given = options.parse(sys.argv[1:])
if (given.nproc or 1) > 1 and "RANK" not in os.environ:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    size = str(given.nproc)
    shared = os.environ | {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
    shared |= {"MASTER_PORT": port, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "harness", *sys.argv[1:]]
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": str(n), "LOCAL_RANK": str(n)})
        for n in range(int(size))
    ]
    for _ in ranks:
        if os.wait()[1]:
            for process in ranks:
                process.kill()
            sys.exit(1)
    sys.exit(0)

import torch.distributed as dist

from harness import training

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def open_store():
    if world == 1:
        return dist.HashStore()
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    fd = socket.create_server((host, port)).detach() if rank == 0 else None
    store = dist.TCPStore(host, port, world, rank == 0, multi_tenant=True, master_listen_fd=fd)
    return dist.PrefixStore("harness", store)


folder = given.log_dir / (given.name or "run")
folder.mkdir(parents=True, exist_ok=True)
place = Placement(rank, world, rank, world, "harness" if world > 1 else None)
context.current = now = context.Context(
    given, place, folder, 0, Log(folder / f"rank{rank}.jsonl"), open_store
)
now.store.add("here", 1)
try:
    training.install(now)
    script.run(given)
finally:
    traceback.print_exc() if sys.exc_info()[0] else None
    training.finish(now)
now.store.set(f"done{rank}", "")
if rank == 0:
    now.store.wait([f"done{n}" for n in range(world)])
