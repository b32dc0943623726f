"""What jobs and their launchers print as they fail."""

import time

from tests.logs import observe


def steps(first, last, total=100):
    return "".join(f"step {n}/{total} loss {5 / n:.3f}\n" for n in range(first, last + 1))


def traceback(rank, error):
    mark = "" if rank is None else f"[rank{rank}]: "
    return f'{mark}Traceback (most recent call last):\n{mark}  File "train.py", line 3, in <module>\n{mark}{error}\n'


def lost(*ranks):
    return "".join(traceback(rank, "RuntimeError: Connection closed by peer [10.0.0.9]:1") for rank in ranks)


def summary(rank, code, host="n1", local=None):
    local = rank if local is None else local
    return f"[0]:\n  host      : {host}\n  rank      : {rank} (local_rank: {local})\n  exitcode  : {code} (pid: {500 + rank})\n"


def timeout(rank, number=7, op="ALLREDUCE"):
    work = f"WorkNCCL(SeqNum={number}, OpType={op}, NumelIn=8, NumelOut=8)"
    return f"[rank{rank}]:[E1 x.cpp:1] [Rank {rank}] Watchdog caught collective operation timeout: {work}\n"


def cancelled(why=""):
    return f"slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2026-01-02T03:04:05 {why}***\n"


def labelled(task, text):
    return "".join(f"{task}: {line}\n" for line in text.splitlines())


def judge(folder, **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    return observe(folder).snapshot(time.time())


RUNNING = "world_size=4\n" + steps(1, 9)
OOM = "torch.OutOfMemoryError: CUDA out of memory. GPU 0 has 1 MiB free."


def raised(error, *functions, mark=""):
    """A traceback through these functions, outermost first. Each calls the next."""
    calls = zip(functions, [*functions[1:], "work"], strict=True)
    frames = "".join(
        f'  File "fit.py", line {len(name)}, in {name}\n    {called}()\n' for name, called in calls
    )
    return marked(mark, f"Traceback (most recent call last):\n{frames}{error}\n")


def uncaught(error, mark=""):
    return raised(error, "<module>", "main", mark=mark)


def marked(mark, text):
    return "".join(f"{mark}{line}\n" for line in text.splitlines())
