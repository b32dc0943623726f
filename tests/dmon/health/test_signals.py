"""A signal that the script has handled and trained on past is not why the job ended."""

import pytest

from tests.logs import T0, append, record, snapshot, write_run


def got(folder, *signals):
    launch = record("launch", T0, v=1, host="node01", pid=9)
    append(folder / "node-node01.jsonl", launch, *(record("signal", at, signal=name) for name, at in signals))


@pytest.mark.parametrize(
    ("name", "before_s", "message", "cause"),
    [
        ("SIGUSR2", 150, "bad shard", "exception"),
        ("SIGUSR2", 2, "bad shard", "exception"),
        ("SIGUSR2", 2, "got SIGUSR2", "interrupted"),
        ("SIGTERM", 2, "bad shard", "exception"),
        ("SIGTERM", 2, "No space left on device", "disk_full"),
        ("SIGTERM", 150, "I/O operation on closed file", "interrupted"),
    ],
)
def test_an_error_that_a_handled_signal_does_not_explain_is_the_cause(
    tmp_path, name, before_s, message, cause
):
    last = write_run(tmp_path, 1, 200, end=None)
    got(tmp_path, (name, last - before_s))
    error = {"type": "ValueError", "message": message}
    append(tmp_path / "rank0.jsonl", record("end", last + 1, status="failed", exit_code=1, error=error))
    assert snapshot(tmp_path).diagnosis.cause == cause


def test_the_signal_that_stopped_the_job_is_named_and_not_an_earlier_one(tmp_path):
    last = write_run(tmp_path, 1, 200, end=None)
    got(tmp_path, ("SIGUSR2", last - 150), ("SIGTERM", last))
    append(tmp_path / "rank0.jsonl", record("end", last + 1, status="stopped", signal="SIGTERM"))
    assert "by SIGTERM" in snapshot(tmp_path).diagnosis.message
