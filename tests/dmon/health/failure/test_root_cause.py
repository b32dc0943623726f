"""Small logs written for the purpose, one for each rule of docs/diagnosis.md."""

import os
import time

import pytest

from tests.dmon.health.failure.printed import (
    OOM,
    RUNNING,
    cancelled,
    judge,
    labelled,
    lost,
    steps,
    summary,
    timeout,
    traceback,
)
from tests.logs import T0, append, record, snapshot, write_run

OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.\n"
AGENT_TRIPS = traceback(None, "AttributeError: 'NoneType' object has no attribute 'is_failed'").replace(
    "train.py", "/env/torch/distributed/launcher/api.py"
)
CASES = {
    "root cause names a victim": (lost(0) + traceback(2, OOM) + lost(1) + summary(0, 1), "gpu_oom", 2),
    "a kill among victims": (lost(0, 1) + summary(3, -9) + summary(0, 1), "killed", 3),
    "the launcher's own kill": (
        "Unable to shutdown process 503 via 15\n" + summary(3, -9) + summary(1, -11),
        "segfault",
        1,
    ),
    "slurm explains a kill": (
        summary(2, -9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.\n",
        "host_oom",
        2,
    ),
    "the rank that does not report": (
        timeout(0) + timeout(1) + timeout(3) + summary(0, -6),
        "collective_timeout",
        2,
    ),
    "the rank that is behind": (
        timeout(0) + timeout(1, 6) + timeout(2) + timeout(3),
        "collective_timeout",
        1,
    ),
    "all report alike": ("".join(map(timeout, range(4))) + summary(2, -6), "collective_timeout", None),
    "one report among four": (timeout(0), "collective_timeout", None),
    "the minority's call": (
        timeout(0) + timeout(1) + timeout(2) + timeout(3, op="BROADCAST"),
        "collective_mismatch",
        3,
    ),
    "an error before a timeout": (traceback(None, OOM) + timeout(0) + timeout(2) + timeout(3), "gpu_oom", 1),
    "an error after a timeout": (
        timeout(0) + timeout(1) + timeout(2) + traceback(0, "ValueError: x"),
        "collective_timeout",
        3,
    ),
    "an error before the limit": (
        traceback(1, "KeyError: 1") + cancelled("DUE TO TIME LIMIT "),
        "exception",
        1,
    ),
    "errors after the limit": (
        cancelled("DUE TO TIME LIMIT ") + traceback(1, "KeyError: 1"),
        "time_limit",
        None,
    ),
    "a bare cancel": (cancelled() + lost(1), "interrupted", None),
    "a cancel after a failed task": (
        "srun: error: n1: task 2: Segmentation fault\n" + cancelled(),
        "segfault",
        None,
    ),
    "an error in the last save": (
        steps(10, 100) + traceback(None, "OSError: [Errno 28] No space left on device"),
        "disk_full",
        None,
    ),
    "spawn says whose": (
        "torch.multiprocessing.spawn.ProcessRaisedException:\n\n-- Process 2 terminated with the following error:\n"
        + traceback(None, OOM),
        "gpu_oom",
        2,
    ),
    "mpirun says whose": (
        traceback(None, "KeyError: 1") + "  Process name: [[9,1],3]\n  Exit code:    1\n",
        "exception",
        3,
    ),
    "every line has a time": (
        "".join(f"[2026-01-02 03:04:05] {line}\n" for line in traceback(1, OOM).splitlines()),
        "gpu_oom",
        1,
    ),
    "a download is no peer": (
        traceback(1, "ConnectionResetError: [Errno 104] Connection reset by peer") + lost(0),
        "exception",
        1,
    ),
    "torch's mark printed twice": (
        lost(0, 1, 3).replace("[rank0]: ", "[rank0]: [rank0]: ") + summary(0, 1),
        "peer_lost",
        2,
    ),
    "slurm explains a pool's lost worker": (
        traceback(None, "concurrent.futures.process.BrokenProcessPool: A worker ended abruptly") + OOM_KILL,
        "host_oom",
        None,
    ),
    "an oom kill explains no other error": (traceback(1, "KeyError: 1") + OOM_KILL, "exception", 1),
    "a host's short and full name": (
        summary(2, -9, "n1.example.org") + OOM_KILL.replace("slurmstepd", "slurmstepd-n1"),
        "host_oom",
        2,
    ),
    "a caught oom before a timeout": (
        "skipping: CUDA out of memory. Tried to allocate 1 GiB\n" + "".join(map(timeout, range(4))),
        "gpu_oom",
        None,
    ),
    "an oom on an error's second line": (
        traceback(1, "RuntimeError: the step failed\n[rank1]: CUDA out of memory. Tried to allocate 1 GiB"),
        "gpu_oom",
        1,
    ),
    "only victims": (lost(0, 1, 3), "peer_lost", 2),
    "every rank raises": (
        "".join(traceback(rank, "KeyError: 1") for rank in range(4)) + summary(1, 1),
        "exception",
        None,
    ),
    "a task is a node": (
        labelled(1, traceback(None, "KeyError: 1") + summary(3, 1, "n2", 1)) + labelled(0, summary(0, -15)),
        "exception",
        3,
    ),
    "a task is a rank": (
        labelled(3, traceback(None, "OSError: [Errno 28] No space left on device")),
        "disk_full",
        3,
    ),
    "buffered steps after the error": (
        traceback(2, "KeyError: 1") + steps(10, 30) + lost(0) + summary(0, 1),
        "exception",
        2,
    ),
    "hardware under a timeout": (
        traceback(1, "RuntimeError: CUDA error: uncorrectable ECC error encountered") + timeout(0),
        "hardware",
        1,
    ),
}


@pytest.mark.parametrize(("ending", "cause", "rank"), CASES.values(), ids=CASES)
def test_the_cause_and_the_rank_at_fault_are_found(tmp_path, ending, cause, rank):
    found = judge(tmp_path, job_out=RUNNING + ending).diagnosis
    assert (found.cause, found.rank) == (cause, rank)


@pytest.mark.parametrize(
    "ending",
    [
        traceback(None, "TimeoutError: hub") + steps(10, 20),
        traceback(1, "KeyError: 1") + "failed (exitcode: 1) local_rank: 1 (pid: 5)\n" + steps(1, 20),
        cancelled("DUE TO JOB REQUEUE ") + steps(5, 100),
        steps(10, 100) + lost(1, 2),
        "Error: could not upload the plot\n",
        "Exception in thread Net:\n" + traceback(None, "RuntimeError: Broken pipe"),
        steps(10, 100) + AGENT_TRIPS + "srun: error: n1: task 0: Exited with exit code 1\n" + cancelled(),
        "skipping: CUDA out of memory. Tried to allocate 1 GiB\n",
    ],
    ids=[
        "a caught error",
        "a restart",
        "a requeue",
        "noise after the end",
        "a script's remark",
        "a helper thread",
        "the launcher trips after the end",
        "a caught oom",
    ],
)
def test_an_error_that_the_job_recovered_from_is_no_failure(tmp_path, ending):
    run = judge(tmp_path, job_out=RUNNING + ending)
    assert (run.diagnosis, run.state in ("running", "finished")) == (None, True)


def test_the_evidence_is_the_culprits_own_traceback_with_its_line(tmp_path):
    run = judge(tmp_path, job_out=RUNNING, job_err=lost(0) + traceback(2, "KeyError: 'x'") + lost(1, 3))
    (evidence,) = run.diagnosis.evidence
    assert (evidence.file, evidence.line) == (str(tmp_path / "job.err"), 4)
    assert evidence.text.endswith("in <module>\nKeyError: 'x'")
    assert (
        run.diagnosis.message
        == "After step 9, rank 2 raised KeyError: 'x' at train.py:3. 3 other ranks went down with it."
    )


def test_a_node_that_left_no_summary_is_not_taken_for_the_one_that_did(tmp_path):
    report = "Sending process {0} closing signal SIGTERM\nfailed (exitcode: 1) local_rank: 1 (pid: {1})\n"
    ending = traceback(1, "KeyError: 1") + traceback(3, "KeyError: 1")
    ending += report.format(500, 501) + summary(1, 1) + report.format(900, 901)
    found = judge(tmp_path, job_out=RUNNING + ending).diagnosis
    assert (found.host, "ranks 1, 3 raised" in found.message) == (None, True)


NCCL_REFUSES = "RuntimeError: NCCL error in: a.cpp:1, invalid usage\nncclInvalidUsage: x\nLast error:\n"


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        (
            "".join(traceback(rank, "RuntimeError: CUDA error: a fault was met") for rank in (0, 1)),
            "ranks 0, 1 hit a GPU error (RuntimeError: CUDA error: a fault was met).",
        ),
        (traceback(None, "NameError: Did you mean: 'b'?") * 2, "Did you mean: 'b'? The log"),
        (traceback(None, "KeyError: 1"), "raised KeyError: 1 at train.py:3."),
        (traceback(0, "KeyError: 1") + traceback(1, "KeyError: 1"), "raised KeyError: 1 at train.py:3."),
        (traceback(None, NCCL_REFUSES + "Error: no such network."), "an NCCL error: no such network at"),
        (traceback(None, "KeyError: 1") * 4, "several processes raised KeyError: 1."),
        (traceback(None, "KeyboardInterrupt"), "by Ctrl-C or SIGINT."),
    ],
)
def test_the_message_quotes_the_error_as_it_was_printed(tmp_path, ending, said):
    assert said in judge(tmp_path, job_out=RUNNING + ending).diagnosis.message


def test_another_ranks_progress_bar_is_no_part_of_the_evidence(tmp_path):
    ending = traceback(None, "KeyError: 1") + "Mapping: 50%|#  | 1/2 [00:01<00:01]\n"
    assert judge(tmp_path, job_out=RUNNING + ending).diagnosis.evidence[0].text.endswith("KeyError: 1")


def test_an_error_in_the_err_file_is_over_once_the_out_file_has_gone_on(tmp_path):
    judge(tmp_path, job_out=RUNNING, job_err=traceback(None, "TimeoutError: hub"))
    os.utime(tmp_path / "job.err", (time.time() - 600,) * 2)
    assert judge(tmp_path).diagnosis is None


def test_a_job_that_dies_before_its_first_step_is_a_run(tmp_path):
    run = judge(
        tmp_path, job_out=traceback(None, "torch.distributed.DistStoreError: wait timeout after 60000ms")
    )
    assert (run.state, run.step, run.diagnosis.cause) == ("failed", None, "rendezvous")


def test_an_error_is_found_behind_a_flood_of_later_ones(tmp_path):
    found = judge(tmp_path, job_out=RUNNING + traceback(2, OOM) + lost(0, 1, 3) * 6000).diagnosis
    assert (found.cause, found.rank, found.evidence[0].line) == ("gpu_oom", 2, 11)


def test_a_harness_node_that_stops_logging_is_blamed_for_the_other_ranks_errors(tmp_path):
    last = write_run(tmp_path, 4, 20, end=None, host=lambda rank: f"n{rank // 2}")
    error = {"type": "RuntimeError", "message": "Connection reset by peer", "traceback": ""}
    for rank in (0, 1):
        append(tmp_path / f"rank{rank}.jsonl", record("end", last + 30, status="failed", error=error))
    found = judge(tmp_path).diagnosis
    assert (found.cause, found.rank, found.host) == ("node_failure", 2, "n1")


def test_slurms_file_says_why_a_harness_job_was_stopped(tmp_path):
    write_run(tmp_path / "run-5", 2, 20, end="stopped", job_id="5", began=T0)
    assert judge(tmp_path).diagnosis.cause == "interrupted"
    assert judge(tmp_path, **{"slurm-5_out": cancelled("DUE TO TIME LIMIT ")}).diagnosis.cause == "time_limit"


def test_a_run_that_is_launched_again_is_starting_before_its_ranks_write(tmp_path):
    last = write_run(tmp_path, 2, 20, end="stopped")
    append(
        tmp_path / "node-node01.jsonl",
        *(record("launch", at, v=1, host="node01", pid=1) for at in (T0 - 1, last + 9)),
    )
    run = snapshot(tmp_path)
    assert (run.state, run.diagnosis) == ("starting", None)
    assert snapshot(tmp_path, later_s=900).state == "stopped"


def test_the_advice_does_not_depend_on_the_words_of_the_error(tmp_path):
    run = judge(tmp_path, job_out=RUNNING + traceback(2, "ValueError: there is no traceback to format"))
    assert run.diagnosis.advice == "Fix the error in that traceback."
