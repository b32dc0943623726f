import os

import pytest

from dmon import catalog
from dmon.actions.export import readings
from dmon.catalog import Query
from tests import logs
from tests.experiments import (
    CRASH,
    TIME_LIMIT,
    joined,
    lines,
    loss_at,
    steps_of,
    trainer_state,
    write,
    write_events,
)

pytest.importorskip("tensorboard")


def exact(first, last, seed=0):
    return {step: loss_at(step, seed) for step in steps_of(first, last)}


def dicts(first, last, seed=0):
    """As the Trainer prints them without its bar: with no step."""
    losses = exact(first, last, seed).items()
    return "".join(
        f"{{'loss': {loss:.4f}, 'learning_rate': 0.001, 'epoch': {n / 100}}}\n" for n, loss in losses
    )


def test_each_metric_comes_from_one_source(tmp_path):
    printed = lines(5, 400, seed=0, more=" | epoch_share 0.5 | 41.2k tok/s")
    write(
        tmp_path,
        {"slurm-7.out": printed, "a/b/checkpoint-300/trainer_state.json": trainer_state(exact(5, 300))},
    )
    tags = {
        "train/epoch": lambda step: step / 100,
        "train/epoch_share": lambda step: 0.5,
        "acc": lambda step: 0.9,
    }
    write_events(tmp_path / "tb", steps_of(5, 350), **tags)
    run = logs.snapshot(tmp_path)
    assert sorted(run.metric_names) == ["acc", "epoch_share", "loss", "tokens_per_s", "train/epoch"]
    assert (run.state, run.job_id, run.attempts, run.notices) == ("finished", "7", 1, ())
    # Exact as far as the event file goes, and as printed from there on.
    wanted = [*exact(5, 350).values(), *(round(loss, 4) for loss in exact(355, 400).values())]
    assert run.loss.mean.tolist() == pytest.approx(wanted, abs=1e-6)
    rows = [(row.step, row.metric) for row in readings(logs.observe(tmp_path).run)]
    assert len(rows) == len(set(rows))
    assert {metric for _, metric in rows} == set(run.metric_names)


def test_output_that_is_held_back_does_not_hold_back_the_run(tmp_path):
    write(tmp_path, {"train.log": lines(5, 100, seed=0)}, modified=logs.T0 + 100)
    write_events(tmp_path / "tb", steps_of(5, 300))
    run = logs.snapshot(tmp_path)
    assert (run.state, run.step, run.total_steps, run.eta_s) == ("running", 300, 400, pytest.approx(100))


def test_an_event_file_that_counts_from_zero_is_moved_by_a_step(tmp_path):
    write(tmp_path, {"train.log": lines(5, 400, seed=0)})
    write_events(tmp_path / "tb", range(50, 401, 50), shift=-1)
    assert logs.snapshot(tmp_path).loss.step.tolist() == list(steps_of(5, 400))
    assert logs.snapshot(tmp_path, run="tb").step == 399


def test_a_printed_time_is_not_mixed_with_an_event_files(tmp_path):
    write(tmp_path, {"train.log": lines(5, 300, at=7200, seed=0)})
    write_events(tmp_path / "tb", steps_of(5, 200), acc=lambda step: 0.9)
    run = logs.snapshot(tmp_path)
    assert (run.loss.time - run.loss.step).tolist() == pytest.approx([logs.T0 + 7195] * 60, abs=1e-3, rel=0)


@pytest.mark.parametrize("jobs", [3, 30])
def test_each_job_of_a_sweep_gets_its_own_files(tmp_path, jobs):
    for job in range(jobs):
        write(tmp_path, {f"logs/s-4821_{job}.out": lines(5, 100, seed=job)})
        write(tmp_path, {f"out/{job}/trainer_state.json": trainer_state(exact(5, 100, job))})
        write_events(tmp_path / f"tb/{job}", steps_of(5, 100), seed=job)
    assert joined(tmp_path) == sorted(
        [f"logs/s-4821_{job}.out", f"tb/{job}", f"out/{job}"] for job in range(jobs)
    )


@pytest.mark.parametrize(
    "printed",
    [
        pytest.param(lines(5, 15, seed=0) + lines(20, 100, seed=1), id="only the first losses are equal"),
        pytest.param(lines(5, 190, seed=0) + lines(195, 200, seed=1), id="the last losses differ"),
        pytest.param(lines(5, 100, at=400, seed=0), id="the same job at another time"),
        pytest.param(lines(5, 50, seed=0) + CRASH, id="a later job went on"),
    ],
)
def test_another_jobs_event_file_stays_apart(tmp_path, printed):
    write(tmp_path, {"train.log": printed})
    write_events(tmp_path / "tb", steps_of(5, 200))
    assert joined(tmp_path) == [["tb"], ["train.log"]]


@pytest.mark.parametrize("told_by", ["nothing", "folder", "printed folder"])
def test_equal_jobs_get_their_files_only_if_something_tells_whose_they_are(tmp_path, told_by):
    wanted = []
    for job in "ab":
        log = f"{job}/train.log" if told_by == "folder" else f"{job}.log"
        write(tmp_path, {log: f"output_dir={job}\n" * (told_by == "printed folder") + lines(5, 100, seed=0)})
        write_events(tmp_path / job / "tb", steps_of(5, 100))
        wanted += [[log], [f"{job}/tb"]] if told_by == "nothing" else [[log, f"{job}/tb"]]
    assert joined(tmp_path) == sorted(wanted)


@pytest.mark.parametrize("printed", [dicts, lambda first, last, seed: lines(first, last, seed=seed)])
def test_a_chain_with_event_files_and_one_state_is_one_run(tmp_path, printed):
    for job, (first, last) in enumerate([(5, 170), (155, 265), (255, 400)], 1):
        write(tmp_path, {f"slurm-{job}.out": printed(first, last, job) + TIME_LIMIT * (job < 3)})
        write_events(
            tmp_path / f"out/runs/Sep21_1{job}-00-00_n{job}", steps_of(first, last), job * 1000, seed=job
        )
    kept = exact(5, 150, 1) | exact(155, 250, 2) | exact(255, 400, 3)
    write(tmp_path, {"out/trainer_state.json": trainer_state(kept)})
    run = logs.snapshot(tmp_path)
    assert (run.state, run.step_unit, run.total_steps, run.attempts, len(run.parts)) == (
        "finished",
        "step",
        400,
        3,
        7,
    )
    assert dict(zip(run.loss.step, run.loss.mean, strict=True)) == pytest.approx(kept, abs=1e-6)
    assert run.goodput == pytest.approx((145 + 95 + 145) / 2145)
    for step in (150, 250):
        (tmp_path / f"out/checkpoint-{step}").mkdir()
    assert (run.steps_lost, logs.snapshot(tmp_path).steps_lost) == (16 + 11, 20 + 15)


@pytest.mark.parametrize("folders", [("tb", "tb"), ("tb/version_0", "tb/version_1")])
def test_the_event_files_keep_the_steps_of_a_log_that_was_overwritten(tmp_path, folders):
    write_events(tmp_path / folders[0], steps_of(5, 170), seed=1)
    write_events(tmp_path / folders[1], steps_of(155, 400), 1000, seed=2, pid=2)
    write(tmp_path, {"train.log": lines(155, 400, seed=2)})
    run = logs.snapshot(tmp_path)
    assert (run.state, run.attempts, run.loss.step.tolist()) == ("finished", 2, list(steps_of(5, 400)))
    assert {row.attempt for row in readings(logs.observe(tmp_path).run)} == {0, 1}


@pytest.mark.parametrize(("pid", "at", "runs"), [(1000, 5, 1), (77, 5, 2), (1000, 9000, 2)])
def test_an_observer_takes_the_event_file_of_its_own_process(tmp_path, pid, at, runs):
    logs.write_run(tmp_path / "logs/gpt", steps=100)
    write_events(tmp_path / "tb", steps_of(5, 100), at, pid=pid, host="node01", acc=lambda step: 0.9)
    assert len(joined(tmp_path)) == runs
    if runs == 1:
        run, alone = logs.snapshot(tmp_path), logs.snapshot(tmp_path, run="gpt")
        assert set(run.metric_names) - set(alone.metric_names) == {"acc"}
        assert run.loss.mean.tolist() == alone.loss.mean.tolist()


def test_an_attached_observer_takes_what_only_slurms_file_has(tmp_path):
    same = {"change": lambda rank, step: {"loss": loss_at(step)}, "job_id": "4821"}
    logs.write_run(tmp_path / "logs/gpt", steps=100, **same)
    write(tmp_path, {"slurm-4821.out": lines(5, 100, seed=0, more=" | acc 0.9")})
    run = logs.snapshot(tmp_path)
    assert ("acc" in run.metric_names, len(run.loss), run.format) == (True, 100, "harness")


def test_the_event_file_has_the_steps_whose_lines_a_killed_job_has_lost(tmp_path):
    write(tmp_path, {"slurm-1.out": lines(5, 100, seed=0) + TIME_LIMIT}, modified=logs.T0 + 200)
    write_events(tmp_path / "tb", steps_of(5, 200))
    os.utime(next(tmp_path.glob("tb/*")), (logs.T0 + 196,) * 2)
    run = logs.snapshot(tmp_path)
    assert (run.state, run.step) == ("stopped", 200)


def test_event_files_may_count_on_where_the_printed_counter_restarts(tmp_path):
    second = "resuming from step 150\n" + lines(155, 400, seed=2, total=250, counted_from=150)
    write(tmp_path, {"slurm-1.out": lines(5, 170, seed=1) + TIME_LIMIT, "slurm-2.out": second})
    write_events(tmp_path / "version_0", steps_of(5, 170), seed=1, shift=-1, acc=lambda step: 0.9)
    write_events(tmp_path / "version_1", steps_of(155, 400), 1000, seed=2, shift=-1, acc=lambda step: 0.9)
    run = logs.observe(tmp_path).snapshot(0, wanted=[("acc", None)])
    assert run.curves["acc", None].step.tolist() == run.loss.step.tolist() == list(steps_of(5, 400))


@pytest.mark.parametrize(("seed", "runs"), [(0, 1), (1, 2)])
def test_a_long_log_without_steps_must_end_with_the_same_losses_too(tmp_path, seed, runs):
    write(tmp_path, {"train.log": dicts(5, 500) + dicts(505, 20_000, seed)})
    write(tmp_path, {"out/trainer_state.json": trainer_state(exact(5, 19_900), 20_000)})
    assert len(joined(tmp_path)) == runs
    assert runs == 2 or logs.snapshot(tmp_path).step == 20_000


@pytest.mark.parametrize("has_path", [True, False])
def test_a_jobs_id_gives_all_its_sources(tmp_path, monkeypatch, has_path):
    write(tmp_path, {"slurm-4821.out": dicts(5, 400), "out/trainer_state.json": trainer_state(exact(5, 400))})
    write_events(tmp_path / "out/runs/a", steps_of(5, 400))
    monkeypatch.chdir(tmp_path)
    run = catalog.read_one_run(Query((tmp_path,) * has_path, job="4821")).snapshot(logs.T0)
    assert [part.kind for part in run.parts] == ["printed", "tensorboard", "trainer_state"]
    assert (run.loss.step.tolist(), run.loss.timed) == (list(steps_of(5, 400)), True)
    assert joined(tmp_path, run="slurm-4821.out") == [["slurm-4821.out"]]


def test_a_jobs_id_leaves_out_the_rest_of_its_chain(tmp_path):
    state = trainer_state(exact(5, 150, 1) | exact(155, 400, 2))
    files = {"slurm-1.out": dicts(5, 170, 1) + TIME_LIMIT, "slurm-2.out": dicts(155, 400, 2)}
    write(tmp_path, files | {"out/trainer_state.json": state})
    write_events(tmp_path / "out/runs/Sep21_10-00-00_n1", steps_of(5, 170), seed=1)
    write_events(tmp_path / "out/runs/Sep21_11-00-00_n1", steps_of(155, 400), 1000, seed=2)
    assert len(joined(tmp_path)) == 1
    runs = [logs.snapshot(tmp_path, job=job) for job in "12"]
    found = [(run.job_id, run.attempts, *run.loss.step[[0, -1]]) for run in runs]
    assert found == [("1", 1, 5, 170), ("2", 1, 155, 400)]
