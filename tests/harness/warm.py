"""Forks real ranks from a process that has already imported torch, which takes most of a job's time.

The ranks run the harness's own patches, script runner and log over gloo. Only the launcher is left out.
"""

import json
import os
import signal
import socket
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch._dynamo
import torch.distributed as dist

from harness import context as contexts
from harness import options, script
from harness.errors import EXIT_REFUSED, Refusal
from harness.placement import Placement
from harness.records import Log
from harness.signals import Signals

PATIENCE_S = 240


def run_rank(request, rank, port):
    given, size = options.parse(request["args"]), request["ranks"]
    torch.seed()
    sys.modules["numpy"].random.seed()
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    if request["plain"]:
        return script.run(given)
    from harness import training

    def open_store():
        return dist.PrefixStore(
            "ranks", dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=PATIENCE_S))
        )

    run_dir = Path("logs/run").absolute()
    context = contexts.current = contexts.Context(
        options=given,
        placement=Placement(rank, size, rank, size, "harness" if size > 1 else None),
        run_dir=run_dir,
        attempt=0,
        log=Log(run_dir / f"rank{rank}.jsonl", print),
        signals=Signals(lambda *_: None),
        open_store=open_store,
    )
    try:
        training.install(context)
        try:
            script.run(given)
            context.clean_exit = True
        finally:
            training.finish(context)
    finally:
        context.settle_step()
        context.log.close()


def be_rank(request, rank, port):
    os.chdir(request["folder"])
    os.dup2(os.open(f"logs/run/rank{rank}.out", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    signal.alarm(PATIENCE_S)
    code = 0
    try:
        run_rank(request, rank, port)
    except SystemExit as leaving:
        code = leaving.code or 0
    except Refusal as refusal:
        print(f"harness: {refusal}")
        code = EXIT_REFUSED
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


def be_store(listener):
    port, fd = listener.getsockname()[1], listener.fileno()
    _store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
    signal.alarm(PATIENCE_S)
    signal.pause()


def fork(function, *args):
    return os.fork() or function(*args)


def run_job(request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, store = listener.getsockname()[1], fork(be_store, listener)
    running = {fork(be_rank, request, rank, port) for rank in range(request["ranks"])}
    code = 0
    while running and not code:
        pid, status = os.wait()
        running.discard(pid)
        code = os.waitstatus_to_exitcode(status)
    for pid in (*running, store):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return code


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    # Not through sys.stdin, whose buffer a forked worker would flush or close.
    with os.fdopen(os.dup(0)) as requests:
        for line in requests:
            print(run_job(json.loads(line)), flush=True)
