import time

from dmon.catalog import Query
from dmon.catalog.live_runs import LiveRuns
from tests.experiments import TIME_LIMIT, lines, loss_at, steps_of, trainer_state, write


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_the_screen_goes_on_with_a_chains_next_job(watch, tmp_path):
    write(tmp_path, {"slurm-1.out": lines(5, 170, 0) + TIME_LIMIT})
    live = watch(tmp_path)
    live.catches_up(170)
    # Until its first step nothing shows whose job it is.
    write(tmp_path, {"slurm-2.out": "rank 0 of 1\n"})
    live.until(lambda update: update.run.name == "slurm-2.out")
    append(tmp_path / "slurm-2.out", lines(155, 200, 1000))
    live.catches_up(200)
    append(tmp_path / "slurm-2.out", lines(205, 265, 1050) + TIME_LIMIT)
    write(tmp_path, {"slurm-3.out": lines(255, 400, 2000)})
    live.catches_up(400)
    live.until(lambda update: update.message is None)
    run = live.update.run
    assert (run.name, run.state, run.attempts, len(run.loss)) == ("slurm-1.out+", "finished", 3, 80)


def test_a_picked_run_stays_on_the_screen_when_it_is_joined(watch, tmp_path):
    write(tmp_path, {"slurm-1.out": lines(5, 170, 0) + TIME_LIMIT})
    live = watch(tmp_path)
    live.catches_up(170)
    live.monitor.select(tmp_path / "slurm-1.out")
    write(tmp_path, {"slurm-2.out": "rank 0 of 1\n"})
    live.until_it_says("A new run has begun")
    append(tmp_path / "slurm-2.out", lines(155, 200, 1000))
    live.catches_up(200)
    live.until(lambda update: update.message is None)


def test_a_state_that_is_saved_again_makes_more_of_the_curve_exact(watch, tmp_path):
    write(tmp_path, {"train.log": lines(5, 120, seed=0)})
    live = watch(tmp_path)
    live.catches_up(120)
    for saved in (100, 200):
        append(tmp_path / "train.log", lines(saved + 25, saved + 120, seed=0))
        state = trainer_state({step: loss_at(step) for step in steps_of(5, saved)})
        write(tmp_path, {f"out/checkpoint-{saved}/trainer_state.json": state})
        live.catches_up(saved + 120)
        assert live.update.run.loss.until(saved, float("inf")).last == loss_at(saved)


def test_runs_are_listed_apart_until_there_has_been_time_to_join_them(tmp_path):
    write(tmp_path, {"slurm-1.out": lines(5, 170, 0) + TIME_LIMIT, "slurm-2.out": lines(155, 200, 1000)})
    runs = LiveRuns(Query((tmp_path,)), join_s=1e-9)
    runs.relist()
    assert len(runs.candidates) == 2
    shown = runs.open(tmp_path / "slurm-2.out").run
    while len(runs.candidates) == 2:
        assert runs.relist()
    shown.refresh(time.time())
    assert len(shown.attempts) == 2
