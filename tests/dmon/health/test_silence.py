import math
import os
import time
from types import SimpleNamespace

import pytest

from dmon import catalog
from dmon.catalog import Query
from tests.logs import append, record, snapshot, write_run
from tui.text.summary import verdict_of

STEPS = "".join(f"2026-03-02 09:00:{n * 5:02} step {n}/90 loss 2.{n}\n" for n in range(1, 10))


def ended_at(clock):
    return f"slurmstepd: error: *** JOB 8 ON n1 CANCELLED AT 2026-03-02T{clock} DUE TO TIME LIMIT ***\n"


@pytest.mark.parametrize(
    ("clock", "silence"), [("09:20:45", "20 min"), ("09:00:49", None), ("11:00:49", None), ("04:00:49", None)]
)
def test_a_long_silence_before_the_time_limit_is_told_and_a_time_zone_is_not(tmp_path, clock, silence):
    (tmp_path / "job.out").write_text(STEPS + ended_at(clock))
    found = snapshot(tmp_path / "job.out").diagnosis
    assert found.cause == "time_limit"
    assert (f"no step for {silence}" in found.message, "more time" in found.advice) == (
        bool(silence),
        not silence,
    )


def test_a_job_that_diverged_before_its_time_limit_is_not_told_to_resume(tmp_path):
    diverged = "".join(f"step {n}/90 loss {2.5 if n < 6 else math.nan}\n" for n in range(1, 12))
    (tmp_path / "job.out").write_text(diverged + ended_at("09:00:00"))
    found = snapshot(tmp_path / "job.out").diagnosis
    assert "NaN at step 6" in found.message and "earlier checkpoint" in found.advice


def test_output_without_steps_is_a_warning_in_a_log_that_is_followed(tmp_path):
    log, now = tmp_path / "job.out", time.time()
    log.write_text(STEPS)
    os.utime(log, (now - 600, now - 600))
    query = Query((log,))
    opened = catalog.open_run(catalog.find(query).runs[0], query, "follow")
    for later, text in enumerate(["", "the server is busy, trying again\n" * 5]):
        if text:
            with log.open("a") as file:
                file.write(text)
        for _ in range(3):
            opened.run.logs[0].next_poll = 0
            opened.run.refresh(now + later)
    severity, text = verdict_of(opened.snapshot(now + 1))
    assert (severity, text) == ("warning", "No step for at least 10 min, though other output goes on.")


def test_a_healthy_headline_says_when_the_last_step_came_and_what_the_log_can_show(tmp_path):
    last = write_run(tmp_path / "harness", 2, 20, end=None, gpus=True)
    append(tmp_path / "harness/rank0.jsonl", record("beat", last, step=20))
    assert verdict_of(snapshot(tmp_path / "harness", later_s=8)) == (
        "success",
        "Step 20 came 8 s ago. This log can show crashes, hangs, NaN, slowdowns, slow ranks and GPU throttling.",
    )
    (tmp_path / "job.out").write_text(STEPS)
    severity, text = verdict_of(snapshot(tmp_path / "job.out", later_s=8))
    assert (severity, text[:21]) == ("information", "Step 9 came 8 s ago. ")
    assert "but not hangs" in text
    (tmp_path / "job.out").write_text(STEPS + "saving\n" * 5)
    assert "the last output came 8 s ago" in verdict_of(snapshot(tmp_path / "job.out", later_s=8))[1]


@pytest.mark.parametrize(("flag", "is_named"), [(0, True), (os.ST_RDONLY, False)])
def test_a_full_log_disk_is_named_and_no_rank_is_blamed(tmp_path, monkeypatch, flag, is_named):
    last = write_run(tmp_path, 2, 20, end=None)
    append(tmp_path / "rank0.jsonl", *(record("beat", last + s, step=20, moving=False) for s in range(90)))
    disk = SimpleNamespace(f_blocks=1000, f_bavail=0, f_frsize=4096, f_flag=flag)
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    run = snapshot(tmp_path)
    assert (run.state, run.concern) == (("silent", "disk_full") if is_named else ("hung", None))


def cut_after(path, lines):
    path.write_text("".join(path.read_text().splitlines(True)[:lines]))


@pytest.mark.parametrize(("steps", "is_told"), [(150, False), (400, True)])
def test_a_rank_that_logs_nothing_while_the_others_train_on_is_no_all_clear(tmp_path, steps, is_told):
    write_run(tmp_path, 4, steps, end=None)
    cut_after(tmp_path / "rank2.jsonl", 101)
    run = snapshot(tmp_path)
    severity, text = verdict_of(run)
    assert (run.state, severity == "warning", run.ranks[2].state == "silent") == ("running", is_told, is_told)
    assert text.startswith("Rank 2 (node01) has logged nothing for 5 min") == is_told


def test_a_rank_that_has_finished_or_still_beats_is_not_silent(tmp_path):
    last = write_run(tmp_path, 3, 400, end=None)
    for rank, after in (
        (1, record("end", last - 299, status="finished")),
        (2, record("beat", last, step=100)),
    ):
        cut_after(tmp_path / f"rank{rank}.jsonl", 101)
        append(tmp_path / f"rank{rank}.jsonl", after)
    assert snapshot(tmp_path).concern is None


def test_a_failure_comes_before_the_alerts_of_its_attempt_while_the_job_restarts(tmp_path):
    last = write_run(
        tmp_path,
        2,
        200,
        end=None,
        may_restart=True,
        change=lambda _, step: {"loss": 9} if step > 190 else None,
    )
    error = {"type": "KeyError", "message": "'x'", "traceback": "KeyError: 'x'\n"}
    append(tmp_path / "rank1.jsonl", record("end", last, status="failed", error=error))
    run = snapshot(tmp_path)
    assert run.open_alerts and verdict_of(run)[1].startswith("Restarting. After step 200, rank 1")


def test_a_failure_keeps_its_step_while_the_others_train_on(tmp_path):
    last = write_run(tmp_path, 2, 200, end=None)
    cut_after(tmp_path / "rank1.jsonl", 51)
    error = {"type": "KeyError", "message": "'x'", "traceback": "KeyError: 'x'\n"}
    append(tmp_path / "rank1.jsonl", record("end", last - 150, status="failed", error=error))
    assert "step 50" in snapshot(tmp_path).diagnosis.message
