"""Forks real ranks from a process that has already imported torch, which takes most of a job's time.

The ranks are the harness's own. Only the launcher is left out. `forked.py` sends a request on a line, and
gets two lines back: the ranks' pids, and the job's exit code.
"""

import json
import os
import signal
import socket
import sys
import traceback
from pathlib import Path

import torch._dynamo
import torch.distributed as dist

from harness.launch import options
from harness.rank import script
from harness.rank.main import RankRunner
from harness.rank_config import RankConfig
from harness.rank_info import RankInfo

TIMEOUT_S = 240


def run_rank(request, rank, store_port, master_port):
    given, size = options.parse(request["args"]), request["ranks"]
    command = [given.script, *given.args]
    torch.seed()
    sys.modules["numpy"].random.seed()
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(master_port))
    if request["plain"]:
        if size > 1:
            os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=str(store_port))
        script.run(command, is_module=False)
        return 0
    info = RankInfo(rank, size, rank, size, "harness" if size > 1 else None)
    address = ("127.0.0.1", store_port) if size > 1 else None
    config = RankConfig(info, str(Path("logs/run").absolute()), store_address=address, **given.for_ranks())
    return RankRunner(config, command).run()


def be_rank(request, rank, *ports):
    os.chdir(request["folder"])
    os.environ.update(request["env"])
    os.dup2(os.open(f"logs/run/rank{rank}.out", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    signal.alarm(TIMEOUT_S)
    try:
        code = run_rank(request, rank, *ports)
    except SystemExit as leaving:
        code = leaving.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


def be_store(listener):
    port, fd = listener.getsockname()[1], listener.fileno()
    options = {"wait_for_workers": False, "master_listen_fd": fd, "use_libuv": torch.__version__ >= "2.8"}
    _store = dist.TCPStore("127.0.0.1", port, is_master=True, **options)
    signal.alarm(TIMEOUT_S)
    signal.pause()


def fork(function, *args):
    return os.fork() or function(*args)


def run_job(request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, store = listener.getsockname()[1], fork(be_store, listener)
    # As the launcher reserves MASTER_PORT.
    master = socket.socket()
    master.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    master.bind(("127.0.0.1", 0))
    pids = [fork(be_rank, request, rank, port, master.getsockname()[1]) for rank in range(request["ranks"])]
    print(json.dumps(pids), flush=True)
    running, code = set(pids), 0
    while running and not code:
        pid, status = os.wait()
        running.discard(pid)
        code = os.waitstatus_to_exitcode(status)
    for pid in (*running, store):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    master.close()
    return code


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    # Not through sys.stdin, whose buffer a forked worker would flush or close.
    with os.fdopen(os.dup(0)) as requests:
        for line in requests:
            print(run_job(json.loads(line)), flush=True)
