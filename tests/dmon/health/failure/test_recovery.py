"""An error stands until the log shows that training went on after it."""

import os
import time

import pytest

from dmon.model.reading.log_tail import LogTail
from tests.dmon.health.failure.printed import OOM, judge, marked, raised, steps, summary, uncaught
from tests.logs import observe

DIED, CAUGHT = uncaught(OOM), raised("ValueError: torn image", "run_epoch", "decode")
FLAT = raised("KeyError: 3", "<module>")
SUMMARY = "wandb: Run summary:\nwandb:   step 9\nwandb:   train/loss 0.556\n"


def bar(first, last):
    return "".join(f"\r{n}%|#| {n}/100 [00:{n:02}<01:00, 1.0it/s]" for n in range(first, last + 1))


def timed(first, last):
    return "".join(f"2026-01-02 03:04:{n:02} step {n}/100 loss 2.0\n" for n in range(first, last + 1))


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


DEAD = {
    "all of standard output is flushed": DIED + steps(1, 30),
    "the rest of it is flushed": steps(1, 9) + DIED + steps(10, 30),
    "the flush holds the last step": DIED + steps(1, 100),
    "torch marks the traceback": steps(1, 9) + marked("[rank1]: ", FLAT) + steps(10, 30),
    "hydra prints it": steps(1, 9) + "Error executing job with overrides: []\n" + CAUGHT + steps(10, 30),
    "a summary follows": bar(1, 9) + "\n" + CAUGHT + SUMMARY,
    "a closing line follows": steps(1, 9) + CAUGHT + "Training finished\n",
    "a closing line follows, and no total": steps(1, 9).replace("/100", "") + CAUGHT + "Training finished\n",
    "a crash follows the closing line": steps(1, 100) + "Training finished\n" + FLAT,
    "the final save fails": steps(1, 100) + raised("OSError: read-only", "main", "save_model"),
    "a kill follows the last step": steps(1, 100) + summary(1, -9),
    "a warning stands above it": steps(1, 9) + "WARNING the cache is cold\n" + FLAT,
    "lsf says so": steps(1, 9) + "Exited with exit code 3.\n",
    "sacct says so": steps(1, 9) + "41_2   fit   gpu   NODE_FAIL   1:0\n",
    "slurm says so": steps(1, 9) + "error: *** STEP 4.0 ON n1 FAILED (non-zero exit code) ***\n",
    "the epilogue says so": steps(1, 9) + "State: FAILED (exit code 2)\n",
}
ALIVE = {
    "a caught error and one step": steps(1, 9) + CAUGHT + steps(10, 10),
    "a caught error before any step": CAUGHT + steps(1, 1),
    "a caught error and a bar": steps(1, 9) + CAUGHT + bar(10, 14) + "\n",
    "a caught error after the end": steps(1, 100) + "Training finished\nERROR:root:no tracker\n" + CAUGHT,
    "a caught error after the last step": steps(1, 100) + "ERROR:root:no tracker\n" + CAUGHT,
    "a caught error after the end, and no total": steps(1, 9).replace("/100", "")
    + "Training finished\nERROR:root:no tracker\n"
    + CAUGHT,
    "a child's error and timed steps": timed(1, 9) + DIED + timed(10, 12),
    "a child's error and a bar": steps(1, 9) + DIED + bar(10, 14) + "\n" + steps(14, 14),
    "a child's error and the job's end": steps(1, 9) + DIED + steps(10, 100),
    "more than a buffer holds": DIED + steps(1, 90).replace("\n", " " * 200 + "\n"),
    "a start that repeats the first line": "job 1 on the cluster\n"
    + steps(1, 9)
    + DIED
    + "job 2 on the cluster\n"
    + steps(10, 12),
    "code that the job runs fails often": steps(1, 3) + DIED + steps(4, 6) + DIED + steps(7, 9),
    "code that a ray worker runs fails": steps(1, 3) + marked("(Judge pid=7) ", DIED) + steps(4, 6),
    "a finalizer's error": steps(1, 100) + raised("OSError: busy", "_run_finalizers"),
    "a new start": steps(1, 9) + DIED + "Resuming from last.pt\n" + steps(10, 12),
}


@pytest.mark.parametrize("log", DEAD.values(), ids=DEAD)
def test_a_job_has_failed_though_more_output_follows(tmp_path, log):
    assert judge(tmp_path, job_out=log).state == "failed"


@pytest.mark.parametrize("log", ALIVE.values(), ids=ALIVE)
@pytest.mark.parametrize("quiet_s", [0, 1000])
def test_a_job_that_trained_on_has_not_failed(tmp_path, log, quiet_s):
    judge(tmp_path, job_out=log)
    age(tmp_path / "job.out", quiet_s)
    assert judge(tmp_path).diagnosis is None


@pytest.mark.parametrize("log", [*DEAD.values(), *ALIVE.values()], ids=[*DEAD, *ALIVE])
def test_a_tail_that_is_fed_in_pieces_keeps_the_same_errors(log):
    data, whole, pieces = log.encode(), LogTail(of_one_rank=False), LogTail(of_one_rank=False)
    whole.feed(data, 0, finished=True)
    for start in range(0, len(data), 37):
        pieces.feed(data[start : start + 37], 0)
    assert (
        [(f.role, f.cause, f.reach, f.line) for f in pieces.findings]
        == [(f.role, f.cause, f.reach, f.line) for f in whole.findings]
        != []
    )


def test_an_error_at_the_top_level_above_all_steps_stands_once_the_log_is_silent(tmp_path):
    assert judge(tmp_path, job_out=FLAT + steps(1, 9)).state == "running"
    age(tmp_path / "job.out", 1000)
    assert judge(tmp_path).state == "failed"


def test_steps_that_arrive_one_by_one_are_no_flushed_buffer(tmp_path):
    (tmp_path / "job.out").write_text(steps(1, 9) + DIED + steps(10, 11))
    observer, now = observe(tmp_path), time.time()
    observer.run.arrivals.extend([(now - 9, 10), (now, 11)])
    assert observer.snapshot(now).state == "running"


@pytest.mark.parametrize(
    ("out", "later_s", "state"),
    [
        (steps(1, 9), 60, "failed"),
        (steps(1, 9), 600, "running"),
        (steps(1, 9) + "Job ended\n", 600, "failed"),
        (steps(1, 100) + "Training finished\n", 0, "failed"),
    ],
    ids=["a late flush", "later steps", "a late closing line", "a crash after the end"],
)
def test_an_uncaught_error_in_the_err_file_is_over_only_after_later_steps(tmp_path, out, later_s, state):
    judge(tmp_path, job_out=out, job_err=DIED)
    age(tmp_path / "job.err", later_s)
    assert judge(tmp_path).state == state


@pytest.mark.parametrize("log", [*DEAD.values(), *ALIVE.values()], ids=[*DEAD, *ALIVE])
def test_a_log_whose_lines_end_in_returns_reads_the_same(tmp_path, log):
    log = "job 1\n" + log
    clean, returns = (judge(tmp_path, job_out=text) for text in (log, log.replace("\n", "\r")))
    assert (returns.state, returns.step) == (clean.state, clean.step)
    if clean.diagnosis:
        assert returns.diagnosis.message == clean.diagnosis.message


def test_returns_are_redraws_once_a_newline_follows(tmp_path):
    log = tmp_path / "job.out"
    log.write_text(steps(1, 3000, 9000).replace("\n", "\r"))
    observer = observe(tmp_path)
    assert observer.snapshot(time.time()).step == 3000
    log.write_text(steps(1, 30000, 90000).replace("\n", "\r") + "\n" + DIED)
    found = observe(tmp_path).snapshot(time.time())
    assert (found.step, found.diagnosis.evidence[0].line) == (30000, 2)
