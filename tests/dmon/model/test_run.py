import math
import os
import time

import pytest

from dmon import catalog
from dmon.actions.export import readings
from dmon.catalog import Query
from dmon.model.run import Run
from dmon.model.timeline import Timeline
from dmon.snapshot.build import OpenRun
from parsers.detect import ReadOptions
from tests.logs import GIB, T0, append, observe, record, report, snapshot, write_run


def test_the_loss_is_the_mean_over_ranks_and_tokens_are_their_sum(tmp_path):
    write_run(
        tmp_path,
        3,
        20,
        step_s=0.5,
        total_steps=100,
        end=None,
        change=lambda rank, step: {"loss": rank + step},
    )
    run = snapshot(tmp_path)
    assert run.loss.mean.tolist() == list(range(2, 22))
    assert (run.tokens.job, run.tokens.per_device, run.eta_s) == (3 * 8192, 8192, 40)
    assert [(rank.rank, rank.loss, rank.ram_bytes, rank.vram_bytes) for rank in run.ranks][2] == (
        2,
        22,
        GIB,
        None,
    )


def test_ranks_that_share_a_batch_do_not_multiply_tokens(tmp_path):
    write_run(tmp_path, 4, 5, dp_rank=lambda rank: rank // 2)
    assert (snapshot(tmp_path).tokens.job, snapshot(tmp_path).tokens.per_device) == (8192, 2048)


@pytest.mark.parametrize("doubt", ["a rank cannot tell", "a rank's log is missing"])
def test_the_jobs_rate_is_unknown_when(tmp_path, doubt):
    write_run(tmp_path, 2, 5, end=None)
    if doubt == "a rank cannot tell":
        append(tmp_path / "rank1.jsonl", record("info", T0 + 6, dp_known=False))
    else:
        (tmp_path / "rank1.jsonl").unlink()
    run = snapshot(tmp_path)
    assert (run.tokens.job, run.ranks[0].tokens_per_s) == (None, 4096)


def test_a_later_attempt_replaces_readings_from_its_first_step_on(tmp_path):
    write_run(tmp_path, 2, 30, end=None, change=lambda rank, step: {"loss": 1})
    write_run(tmp_path, 2, 25, first=21, began=T0 + 45, change=lambda rank, step: {"loss": 2})
    run = snapshot(tmp_path)
    assert run.loss.mean.tolist() == [1] * 20 + [2] * 5
    assert (run.attempts, run.steps_lost, run.step, run.goodput) == (2, 10, 25, 25 / 50)
    assert report(observe(tmp_path))["ranks"][1]["loss"]["points"] == 25


def test_at_a_step_the_run_is_as_it_stood_then(tmp_path):
    write_run(tmp_path, 2, 50, total_steps=50, skew={1: 500}, host=lambda rank: f"h{rank}")
    run = snapshot(tmp_path, at=20)
    assert (run.state, run.step, len(run.loss), run.eta_s) == ("running", 20, 20, 30)
    assert [rank.step for rank in run.ranks] == [20, 20]
    assert snapshot(tmp_path, at=51).state == "finished"


def test_a_log_without_times_plays_by_step(tmp_path):
    (tmp_path / "job.log").write_text("".join(f"step {n * 10} loss {1 / n}\n" for n in range(1, 6)))
    opened = observe(tmp_path)
    timeline = Timeline.of(opened.run)
    assert [opened.snapshot(0, timeline.moment(at)).step for at in range(5)] == [10, 20, 30, 40, 50]
    assert timeline.stepped(timeline.position_of(30), -1) == 1


def test_what_a_wrapped_script_prints_adds_to_what_was_logged(tmp_path):
    write_run(tmp_path, 2, 40, change=lambda rank, step: {"loss": 3})
    lines = (f"step {n}/40 loss 9.0 acc {n / 100}\nstep {n}/40 val_loss {n}\n" for n in (10, 20, 30, 40))
    (tmp_path / "rank0.out").write_text("".join(lines))
    run = snapshot(tmp_path)
    assert (set(run.loss.mean), run.eval_loss.step.tolist(), run.total_steps) == ({3}, [10, 20, 30, 40], 40)
    assert "acc" in run.metric_names


def test_evaluations_printed_by_epoch_are_placed_on_the_steps(tmp_path):
    write_run(tmp_path, 1, 90)
    (tmp_path / "rank0.out").write_text(
        "".join(f"Epoch {n} train_loss 2.{n} val_loss 1.{n}\n" for n in (1, 2, 3))
    )
    assert snapshot(tmp_path).eval_loss.step.tolist() == [30, 60, 90]


def test_past_the_memory_ceiling_old_rows_are_pooled_and_export_still_has_all(tmp_path):
    write_run(tmp_path, 12, 700, change=lambda rank, step: {"loss": 50} if (rank, step) == (7, 90) else None)
    whole = observe(tmp_path)
    small = OpenRun(Run(catalog.find(Query((tmp_path,))).runs[0], ReadOptions(), "once", ceiling=200_000))
    small.run.refresh(time.time())
    assert sum(len(table) for tables in small.run.attempts[0].tables.values() for table in tables) <= 12 * 400
    got, wanted = small.snapshot(0), whole.snapshot(0)
    assert got.loss.mean == pytest.approx(wanted.loss.mean)
    assert (got.loss.high[89], got.alerts) == (50, wanted.alerts)
    assert "minimum, mean and maximum" in got.notices[0]
    assert report(small)["ranks"] == report(whole)["ranks"]
    assert sorted(readings(small.run)) == sorted(readings(whole.run))


def test_a_plain_log_that_goes_quiet_is_silent_and_says_for_how_long(tmp_path):
    log = tmp_path / "job.log"
    log.write_text("step 1 loss 2.0\nstep 2 loss 1.5\n")
    assert observe(log).snapshot(time.time()).state == "running"
    os.utime(log, (time.time() - 7200,) * 2)
    run = observe(log).snapshot(time.time())
    assert (run.state, run.diagnosis) == ("silent", None)
    assert "2h 00m" in run.remark


def test_the_report_is_strict_json_with_unknowns_as_null(tmp_path):
    write_run(
        tmp_path, 1, 2, change=lambda rank, step: {"loss": math.nan if step == 2 else 1, "tokens": None}
    )
    found = report(observe(tmp_path))
    assert found["loss"] == {"points": 2, "first": 1, "last": "nan", "min": 1, "max": 1}
    assert [found[name] for name in ("tokens_per_s", "eval_loss", "total_steps", "eta_s")] == [None] * 4


def test_a_refusal_by_the_harness_is_quoted_whole(tmp_path):
    last, sentence = (
        write_run(tmp_path, 1, 2, end=None),
        "every rank has the same batches. " * 9 + "Use a loader.",
    )
    append(
        tmp_path / "rank0.jsonl",
        record("end", last, status="failed", error={"type": "Refusal", "message": sentence}),
    )
    assert snapshot(tmp_path).diagnosis.message == f"The harness stopped the job: {sentence}"
