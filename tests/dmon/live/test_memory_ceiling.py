"""A screen's one memory ceiling: what it drops of long runs, and what still shows."""

import math

import numpy as np
import pytest

from dmon.actions.export import readings
from dmon.catalog import Query
from dmon.live import ViewRequest, memory_ceiling, updater
from dmon.model.reading import polling
from tests import logs

CEILING, STEPS = 4_500_000, 20_000


@pytest.fixture(autouse=True)
def small_ceiling(monkeypatch):
    monkeypatch.setattr(memory_ceiling, "MEMORY_CEILING_BYTES", CEILING)
    monkeypatch.setattr(polling, "TURN_BYTES", 1)
    monkeypatch.setattr(updater, "LOAD_SLICE_S", 0.002)


def loaded(*paths, curves=()):
    screen = updater.Updater(Query(paths))
    screen.request = ViewRequest(curves)
    while screen.tick() is None or screen.is_busy:
        pass
    screen.tick()
    return screen


def faults(rank, step):
    if (rank, step) == (1, 3333):
        return {"loss": 90.0}
    if (rank, step) == (0, 7777):
        return {"loss": math.nan}
    metrics = {"accuracy": step / STEPS} if step % 1000 == 0 else None
    return {"grad_norm": 1.0 + 70 * (step in (2222, 5555)), "metrics": metrics}


@pytest.mark.parametrize("ranks", [2, 9])
def test_old_steps_are_dropped_and_what_stood_out_stays(tmp_path, ranks):
    logs.write_run(tmp_path, ranks, STEPS, change=faults)
    screen, whole = loaded(tmp_path, curves=(("grad_norm", None), ("accuracy", None))), logs.observe(tmp_path)
    got, wanted = screen.latest.run, whole.snapshot(0)
    assert len(got.loss) < STEPS / 3 and (got.step, got.state) == (STEPS, "finished")
    assert {1, 3333, 7777} <= set(got.loss.step)
    # Each mean is still that of all ranks.
    np.testing.assert_allclose(got.loss.mean, wanted.loss.mean[got.loss.step.astype(int) - 1])
    norms = got.curves["grad_norm", None]
    assert norms.step[norms.mean > 1].tolist() == [2222, 5555]
    assert len(got.curves["accuracy", None]) == 20
    assert got.alerts == wanted.alerts and {"loss_spike", "nan_loss"} <= {each.kind for each in got.alerts}
    assert "only those that stand out" in got.notices[0] and not wanted.notices
    assert sum(1 for _ in readings(screen.selection.opened.run)) == sum(1 for _ in readings(whole.run))


def write_text(path, first, last, spike=0):
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        for step in range(first, last + 1):
            file.write(f"step {step} loss {50 if step == spike else 2 + step * 7919 % 100 / 1000:.4f}\n")


def test_runs_that_are_open_together_share_the_ceiling(tmp_path):
    paths = [tmp_path / name / "train.log" for name in "abc"]
    for path in paths:
        write_text(path, 1, 7000, spike=1234)
    assert len(loaded(paths[0]).latest.run.loss) == 7000
    update = loaded(*paths).latest
    for run in (update.run, *update.overlay):
        assert len(run.loss) < 4000 and run.loss.mean.max() == 50 and run.notices
    assert len(update.overlay) == 2


def test_the_jobs_of_a_chain_share_the_ceiling_and_keep_their_alerts(tmp_path):
    write_text(tmp_path / "slurm-1.out", 1, 7000, spike=1234)
    for job in (2, 3):
        first = 7000 * (job - 1)
        (tmp_path / f"slurm-{job}.out").write_text(f"Resuming from checkpoint ckpt/checkpoint-{first}\n")
        write_text(tmp_path / f"slurm-{job}.out", first + 1, first + 7000)
    got, wanted = loaded(tmp_path).latest.run, logs.snapshot(tmp_path)
    assert got.attempts == 3 and len(got.loss) < len(wanted.loss) * 0.7
    assert got.alerts == wanted.alerts and [alert.step for alert in got.alerts] == [1234]


def test_a_rank_that_appears_later_is_averaged_with_the_others_at_every_step(tmp_path):
    logs.write_run(tmp_path / "run", 3, 9000)
    (tmp_path / "run" / "rank2.jsonl").rename(tmp_path / "late")
    screen = loaded(tmp_path / "run")
    assert len(screen.latest.run.loss) < 9000
    (tmp_path / "late").rename(tmp_path / "run" / "rank2.jsonl")
    screen.is_woken = True
    while screen.tick() is None or screen.is_busy or screen.latest.run.loss.count[-1] < 3:
        pass
    assert set(screen.latest.run.loss.count) == {3}
