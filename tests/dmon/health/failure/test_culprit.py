"""The rank and the host at fault in jobs of several nodes."""

import pytest

from tests.dmon.health.failure.printed import (
    OOM,
    cancelled,
    judge,
    labelled,
    lost,
    marked,
    raised,
    steps,
    summary,
    timeout,
    traceback,
    uncaught,
)

RUNNING = "world_size=6\n" + steps(1, 9)
GLOO_TIMEOUT = "RuntimeError: Timed out waiting 9ms for recv operation to complete"
RAY_WORKERS = "".join(
    f"- (ip=10.0.0.{r // 2}, pid=8{r}) world_rank={r}, local_rank={r % 2}\n" for r in range(6)
)


def nccl(rank, pid=None):
    """Two ranks on each of n0, n1 and n2."""
    process = f"n{rank // 2}:{pid or 700 + rank}:1 [0] NCCL INFO"
    return f"{process} Bootstrap : Using ib0:10.0.0.{rank // 2}<0>\n{process} comm 0x1 rank {rank} nranks 6\n"


def closed_by(peer, *ranks):
    return "".join(traceback(rank, f"RuntimeError: Connection closed by peer [{peer}]:1") for rank in ranks)


def exit_of(rank, code=1):
    return summary(rank, code, f"n{rank // 2}", rank % 2)


def recorded(rank, error):
    return exit_of(rank) + "  traceback : " + marked("  ", uncaught(error)).lstrip()


def timeouts(*ranks):
    return "".join(map(timeout, ranks))


def srun(host, tasks, how="Aborted"):
    return f"srun: error: {host}: tasks {tasks}: {how}\n"


PLACED = "".join(map(nccl, range(6)))
CASES = {
    "an error in the summary": (
        recorded(0, "RuntimeError: Connection reset by peer") + recorded(3, OOM),
        3,
        "n1",
    ),
    "the same pids on each node": (
        "".join(nccl(rank, 70 + rank % 2) for rank in range(6))
        + "n1:71:9 [1] NCCL WARN Failed to CUDA calloc 8\n"
        + timeouts(0),
        3,
        "n1",
    ),
    "a role that names the host": (marked("[n2:1]:", uncaught(OOM)) + exit_of(0) + exit_of(4, -15), 5, "n2"),
    "the exit before any other error": (
        uncaught(OOM) + exit_of(3) + closed_by("x", None) + exit_of(1),
        3,
        "n1",
    ),
    "a task between two of a host": (
        "".join(labelled(r, timeout(r)) for r in (0, 1, 2, 3, 5)) + srun("n0", "0-2") + srun("n1", "3,5"),
        4,
        "n1",
    ),
    "the only node size that fits": (timeouts(0, 1, 2, 4, 5) + exit_of(1, -6) + exit_of(2, -6), 3, "n1"),
    "the one node that is left": (
        timeouts(0, 1, 4, 5) + exit_of(1, -6) + exit_of(5, -6) + srun("n1", "1", "Terminated"),
        None,
        "n1",
    ),
    "deepspeed's list of ranks": (
        "global_rank_mapping=defaultdict(list, {'me@east': [0, 1, 2], 'me@west': [3, 4, 5]})\n"
        + timeouts(0, 1, 2, 3, 4),
        5,
        "west",
    ),
    "a line that gives a rank's pid": (
        "host=n2 pid=77 rank=5\n" + "job.sh: line 2: 77 Killed  python\n",
        5,
        "n2",
    ),
    "the host in syslog": (
        timeouts(*range(6)) + "Jan  2 03:04:05 n1 kernel: NVRM: Xid (PCI:0): 79, lost\n",
        None,
        "n1",
    ),
    "an xid and the missing rank": (
        PLACED + timeouts(0, 1, 3, 4, 5) + "NVRM: Xid (PCI:0): 79, lost\n",
        2,
        "n1",
    ),
    "the host in every broken link": (
        PLACED + closed_by("10.0.0.1", 0, 4) + closed_by("10.0.0.0", 2) + closed_by("10.0.0.2", 3),
        None,
        "n1",
    ),
    "a peer's memory is gone": (
        traceback(0, "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink")
        + traceback(1, OOM),
        1,
        None,
    ),
    "the stuck watchdog": (
        "[rank2]: watchdog got stuck for 480 seconds\n" + timeouts(0, 1, 3, 4, 5),
        2,
        None,
    ),
    "spawn counts within its node": (
        PLACED
        + "-- Process 1 terminated with the following error:\n"
        + uncaught(OOM)
        + closed_by("x", 0, 1, 2, 3),
        5,
        "n2",
    ),
    "the rank in the logger's line": ("[rank 4] ERROR giving up\n" + uncaught(OOM), 4, None),
    "the rank that aborts among victims": (closed_by("x", 0, 1) + exit_of(3, -6), 3, "n1"),
    "a package's name is no pod": ("Name:  torch\n" + traceback(4, OOM), 4, None),
    "the rank that waited for the rest": (
        traceback(0, "DistStoreError: waiting for clients. 5/6 clients joined") + exit_of(0),
        None,
        None,
    ),
    "one copy of the loss scaler's error": (
        traceback(3, "Exception: Current loss scale already at minimum") + exit_of(3),
        None,
        None,
    ),
    "a host without a digit": (marked("west: ", traceback(4, OOM)), 4, "west"),
    "an error that names its node": (traceback(4, "ValueError: Rank 4, node n2, device 0: bad"), 4, "n2"),
    "the peer that lost none": (PLACED + closed_by("10.0.0.2", 0) + closed_by("10.0.0.0", 2), None, "n2"),
    "the peer of a failed node": (
        PLACED + closed_by("10.0.0.1", 0) + cancelled("DUE TO NODE FAILURE "),
        None,
        "n1",
    ),
    "mpi's lost daemon": (
        "PRTE has lost communication with a remote daemon.\n\n  HNP daemon   : [a@0,0] on node n0\n  Remote daemon: [a@0,2] on node n2\n",
        None,
        "n2",
    ),
    "pdsh's lost connection": ("pdsh@n0: n2: ssh exited with exit code 255\n" + timeouts(0, 1), None, "n2"),
    "the odd traceback among timeouts": (
        "".join(
            raised(GLOO_TIMEOUT, "main", "save" if r == 2 else "forward", mark=f"[rank{r}]: ")
            for r in range(6)
        ),
        2,
        None,
    ),
    "the odd error": (
        traceback(0, "RuntimeError: a peer gave up")
        + traceback(1, "RuntimeError: a peer gave up")
        + traceback(4, "KeyError: 1"),
        4,
        None,
    ),
    "the odd model": (
        "".join(
            traceback(
                r,
                f"RuntimeError: DDP expects same model across all ranks, but Rank {r} has {7 + (r == 1)} params",
            )
            for r in range(3)
        ),
        1,
        None,
    ),
    "one copy of a shared error": (
        traceback(0, "KeyError: 1") + exit_of(0) + exit_of(1) + exit_of(3),
        None,
        None,
    ),
    "the first of many to exit": (uncaught("KeyError: 1") * 4 + recorded(3, "KeyError: 1"), None, None),
    "ray's copy of a shared error": (
        RAY_WORKERS
        + marked("(W pid=83, ip=10.0.0.1) ", uncaught("KeyError: 1 [repeated 5x across cluster]")),
        None,
        None,
    ),
    "exits on two hosts": (srun("n0", "0-1", "Killed") + srun("n1", "2-3", "Killed"), None, None),
    "the rank that a checkpoint names": (
        PLACED
        + traceback(0, "CheckpointException: ranks:dict_keys([5])")
        + traceback(0, "OSError: stale handle").replace("last):", "last): (RANK 5)"),
        5,
        "n2",
    ),
    "ray's task": (
        RAY_WORKERS
        + uncaught("ray.exceptions.RayTaskError(KeyError): ray::W.step() (pid=83, ip=10.0.0.1)")
        + '  File "w.py", line 2, in step\nKeyError: 1\n',
        3,
        "10.0.0.1",
    ),
    "ray's dead actor": (
        RAY_WORKERS
        + uncaught("ray.exceptions.ActorDiedError: The actor died unexpectedly.\n\tpid: 84\n\tip: 10.0.0.2"),
        4,
        "10.0.0.2",
    ),
}


@pytest.mark.parametrize(("ending", "rank", "host"), CASES.values(), ids=CASES)
def test_the_rank_and_the_host_at_fault_are_found(tmp_path, ending, rank, host):
    found = judge(tmp_path, job_out=RUNNING + ending).diagnosis
    assert (found.rank, found.host) == (rank, host)


def test_ranks_that_are_dealt_out_in_turn_get_no_host_from_their_neighbours(tmp_path):
    ending = (
        "".join(labelled(r, timeout(r)) for r in (0, 1, 2, 4, 5)) + srun("n0", "0,2,4") + srun("n1", "1,5")
    )
    found = judge(tmp_path, job_out=RUNNING + ending).diagnosis
    assert (found.rank, found.host) == (3, None)


def pods(folder, **files):
    for number, name in enumerate(("fit-master-0", "fit-worker-0")):
        (folder / f"{name}.log").write_text(steps(1, 9) + closed_by("10.9.9.9", number))
    return judge(folder, **files).diagnosis


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("The node was low on resource: memory.", "host_oom"),
        ("The node was low on resource: ephemeral-storage.", "disk_full"),
        ("The node is being drained.", "preempted"),
    ],
)
def test_an_evicted_pod_is_the_host_at_fault(tmp_path, message, cause):
    found = pods(tmp_path, describe_txt=f"Name:    fit-worker-1\nReason:  Evicted\nMessage: {message}\n")
    assert (found.cause, found.host) == (cause, "fit-worker-1")


def test_a_pods_number_gives_its_rank_and_another_jobs_pod_is_ignored(tmp_path):
    listing = "NAME READY STATUS\nold-worker-3 0/1 OOMKilled\nfit-worker-1 0/1 OOMKilled\n"
    found = pods(tmp_path, pods_txt=listing)
    assert (found.rank, found.host) == (2, "fit-worker-1")


@pytest.mark.parametrize(("start", "is_whole"), [("", False), ("world_size=3\n", True)])
def test_no_rank_is_said_to_be_missing_only_where_the_world_size_is_known(tmp_path, start, is_whole):
    found = judge(tmp_path, job_out=start + steps(1, 9) + "".join(map(timeout, range(3)))).diagnosis
    assert found.rank is None
    assert ("none was missing" in found.message) == ("network" in found.advice) == is_whole


@pytest.mark.parametrize(
    ("victims", "code", "cause", "rank"),
    [((0, 1), 3, "exception", 2), ((None,), 3, "exception", 2), ((None,), 1, "peer_lost", None)],
)
def test_the_first_process_that_mpirun_names_is_at_fault_if_it_is_no_victim(
    tmp_path, victims, code, cause, rank
):
    report = f"  Process name: [[7,1],2]\n  Exit code:    {code}\n"
    found = judge(tmp_path, job_out=steps(1, 9) + lost(*victims) + report).diagnosis
    assert (found.cause, found.rank) == (cause, rank)
