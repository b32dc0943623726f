"""A script under the harness that catches its error, prints it and exits with 0."""

import os

import pytest

from dmon.health.failure import caught_exit
from tests import logs
from tests.dmon.health.failure.printed import OOM, raised, steps, uncaught

CAUGHT = raised("ValueError: torn image", "run_epoch", "decode")
LAST = logs.T0 + 30


def run(folder, output, *, beat=None, written=LAST + 0.1, **start):
    """Rank 1 printed `output`. `beat` is a heartbeat's step, and the output's length then."""
    logs.write_run(folder, 2, 30, end=None, **start)
    if beat:
        logs.append(folder / "rank1.jsonl", logs.record("beat", LAST, step=beat[0], out_bytes=beat[1]))
    for rank in range(2):
        logs.append(folder / f"rank{rank}.jsonl", logs.record("end", LAST + 1, status="finished"))
        (folder / f"rank{rank}.out").write_text(output * rank)
        os.utime(folder / f"rank{rank}.out", (written, written))
    return logs.snapshot(folder)


FAILED = {
    "at the top level": (uncaught(OOM) + "Bye\n", {}),
    "in a function": (CAUGHT, {}),
    "short of the total": (CAUGHT + "Bye\n", {"total_steps": 90}),
    "after a heartbeat of the last step": (CAUGHT + "Bye\n", {"beat": (30, 0)}),
}
FINISHED = {
    "the total was reached": (uncaught(OOM), {"total_steps": 30}),
    "a heartbeat shows later steps": (uncaught(OOM), {"beat": (20, len(uncaught(OOM)))}),
    "steps were printed after it": (uncaught(OOM) + steps(29, 30), {}),
    "the file is older than the last step": (uncaught(OOM), {"written": LAST - 3}),
    "a function caught it, and other output follows": (CAUGHT + "Bye\n", {}),
    "it recurs": (CAUGHT * 3, {}),
    "a peer left first": (uncaught("RuntimeError: Connection closed by peer [10.0.0.9]:1"), {}),
}


@pytest.mark.parametrize(("output", "options"), FAILED.values(), ids=FAILED)
def test_a_traceback_after_the_last_step_stands(tmp_path, output, options):
    found = run(tmp_path, output, **options)
    assert (found.state, found.diagnosis.rank) == ("failed", 1)
    assert "exited with 0" in found.diagnosis.message
    assert found.diagnosis.evidence[0].line == 1


@pytest.mark.parametrize(("output", "options"), FINISHED.values(), ids=FINISHED)
def test_one_that_did_not_end_training_is_no_failure(tmp_path, output, options):
    assert run(tmp_path, output, **options).state == "finished"


def test_a_rank_that_the_others_trained_on_without_is_told_with_its_own_step(tmp_path):
    run(tmp_path, uncaught(OOM), total_steps=40)
    (tmp_path / "rank0.jsonl").unlink()
    logs.write_run(tmp_path / "whole", 2, 40, total_steps=40)
    (tmp_path / "whole/rank0.jsonl").rename(tmp_path / "rank0.jsonl")
    (tmp_path / "whole/rank1.jsonl").unlink()
    assert logs.snapshot(tmp_path).diagnosis.message.startswith(
        "After step 30, rank 1 (node01) ran out of GPU"
    )


def test_the_output_of_a_rank_that_has_ended_is_read_once(tmp_path, monkeypatch):
    run(tmp_path, uncaught(OOM))
    opened = logs.observe(tmp_path)
    opened.snapshot(opened.run.last_write + 60)
    monkeypatch.delattr(caught_exit, "output_path")
    assert opened.snapshot(opened.run.last_write + 900).state == "failed"
