"""What a diagnosis quotes, shows and advises."""

import pytest

from tests.dmon.health.failure.printed import (
    OOM,
    RUNNING,
    cancelled,
    judge,
    marked,
    raised,
    summary,
    timeout,
    traceback,
    uncaught,
)
from tests.logs import append, record, snapshot, write_run

CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
ROOT = raised("KeyError: 'mask'", "collate")
CHAIN = ROOT + CAUSED + uncaught("RuntimeError: the batch failed")
IN_LOADER = uncaught("KeyError: Caught KeyError in DataLoader worker process 1.") + "Original " + ROOT
IN_ENGINE = marked("(Engine pid=7) ERROR 01-02 03:04:05 [core.py:9] ", ROOT)
SIGTERM = "Received 15 death signal, shutting down workers\n"


@pytest.mark.parametrize(
    "ending",
    [CHAIN, IN_LOADER, IN_ENGINE + uncaught("EngineError: see the trace above for the root cause")],
    ids=["a chain", "a loader's worker", "an engine's logger"],
)
def test_the_headline_and_the_first_evidence_are_the_root_error(tmp_path, ending):
    found = judge(tmp_path, job_out=RUNNING + ending).diagnosis
    assert "raised KeyError: 'mask'" in found.message
    assert found.evidence[0].text.strip() == ROOT.strip()


def test_the_error_that_ended_a_chain_is_shown_second(tmp_path):
    found = judge(tmp_path, job_out=RUNNING + CHAIN).diagnosis
    assert "in collate (fit.py:7), and then RuntimeError: the batch failed." in found.message
    assert [each.line for each in found.evidence] == [11, 18]


def test_the_root_of_a_chain_is_found_in_the_harnesss_record_too(tmp_path):
    last = write_run(tmp_path, 1, 20, end=None)
    error = {"type": "RuntimeError", "message": "the batch failed", "traceback": CHAIN}
    append(tmp_path / "rank0.jsonl", record("end", last + 1, status="failed", error=error))
    assert "raised KeyError: 'mask' in collate" in snapshot(tmp_path).diagnosis.message


def test_an_exit_without_a_reason_quotes_the_last_error_that_was_printed(tmp_path):
    found = judge(tmp_path, job_out=RUNNING + "WARNING giving up\n" + ROOT + summary(1, 3)).diagnosis
    assert "exited with code 3. The last error before that is KeyError: 'mask'." in found.message


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("Killing subprocess 5\nMain process received SIGINT, exiting\n", "interrupted"),
        (raised("EOFError", "poll") + uncaught("KeyboardInterrupt"), "interrupted"),
        (traceback(1, OOM) + uncaught("KeyboardInterrupt"), "gpu_oom"),
        (SIGTERM + traceback(1, "ValueError: write to closed file"), "interrupted"),
        (SIGTERM + traceback(1, "KeyError: 'scheduler'"), "exception"),
        (cancelled("DUE TO PREEMPTION ") + traceback(0, "OSError: Disk quota exceeded"), "disk_full"),
    ],
)
def test_a_stop_explains_only_the_errors_that_it_causes(tmp_path, ending, cause):
    assert judge(tmp_path, job_out=RUNNING + ending).diagnosis.cause == cause


@pytest.mark.parametrize(
    ("ending", "word", "supported"),
    [
        (SIGTERM.replace("15", "1"), "tmux", True),
        (SIGTERM, "tmux", False),
        (uncaught("KeyboardInterrupt"), "tmux", False),
        (raised("OSError: No space left on device", "save_model"), "checkpoint", True),
        (raised("OSError: No space left on device", "write_plot"), "checkpoint", False),
        (
            uncaught("RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error."),
            "/dev/shm",
            True,
        ),
        (IN_LOADER, "/dev/shm", False),
        (uncaught("RuntimeError: CUDA error: invalid device ordinal"), "CUDA_LAUNCH_BLOCKING", False),
        (raised(OOM, "main", "forward"), "micro-batch", True),
        (raised(OOM, "main", "from_pretrained"), "micro-batch", False),
        ("".join(map(timeout, range(3))), "missing rank", True),
        ("".join(map(timeout, range(4))), "missing rank", False),
        (cancelled("DUE TO NODE FAILURE "), "that node", False),
        (summary(1, 2), "traceback", False),
    ],
)
def test_advice_is_given_only_where_the_evidence_supports_it(tmp_path, ending, word, supported):
    assert (word in judge(tmp_path, job_out=RUNNING + ending).diagnosis.advice) == supported
