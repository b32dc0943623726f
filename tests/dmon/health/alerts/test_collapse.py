import math

import numpy as np
import pytest

from dmon.health.alerts.collapse import collapses
from dmon.model.curve import single
from dmon.model.headline import Headline, MetricChoice
from tests import logs
from tui.text.summary import verdict_of


def alerts(values, goal="max", has_ended=False):
    steps = np.arange(1.0, len(values) + 1)
    return list(
        collapses(Headline("reward", goal, single(steps, steps, np.asarray(values, dtype=float))), has_ended)
    )


def learnt(x):
    return 1 - np.exp(-6 * x)


def until(x, start, length=0.03):
    return np.clip(1 - (x - start) / length, 0, 1)


# Each takes the share of the run that is done, and a source of noise.
HEALTHY = {
    "rises": lambda x, r: 0.1 + 0.8 * learnt(x) + r.normal(0, 0.05, len(x)),
    "noisy": lambda x, r: 0.1 + 0.6 * learnt(x) + r.normal(0, 0.25, len(x)),
    "wins or loses": lambda x, r: r.random(len(x)) < 0.1 + 0.7 * learnt(x),
    "seldom wins": lambda x, r: r.random(len(x)) < 0.03,
    "heavy tail": lambda x, r: (1 + 9 * learnt(x)) * r.lognormal(0, 1, len(x)),
    "negative": lambda x, r: -1200 + 1000 * learnt(x) + r.normal(0, 120, len(x)),
    "one lucky reading": lambda x, r: r.normal(0.5, 0.02, len(x)) + 20 * (x == x[len(x) // 3]),
    "short dip": lambda x, r: 0.1 + 0.8 * learnt(x) * (abs(x - 0.6) > 0.03) + r.normal(0, 0.03, len(x)),
    "sags": lambda x, r: 0.8 * learnt(x) - 0.1 + 0.2 * until(x, 0.6) + r.normal(0, 0.02, len(x)),
    "worse at first": lambda x, r: -300 + 150 * until(x, 0, 0.1) + 500 * x**3 + r.normal(0, 30, len(x)),
}
COLLAPSED = {
    "at once": lambda x, r: 0.1 + 0.8 * learnt(x) * until(x, 0.6) + r.normal(0, 0.04, len(x)),
    "slowly": lambda x, r: 0.1 + 0.8 * learnt(x) * until(x, 0.4, 0.4) + r.normal(0, 0.04, len(x)),
    "from the start's level": lambda x, r: 0.1 + 0.7 * until(x, 0.4) + r.normal(0, 0.04, len(x)),
    "negative": lambda x, r: -1200 + 1000 * learnt(x) * until(x, 0.6) + r.normal(0, 60, len(x)),
}


def curves(shape):
    for count in (40, 150, 1000):
        for seed in range(10):
            yield shape(np.arange(count) / count, np.random.default_rng(seed))


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_curve_raises_nothing(name):
    assert [alerts(curve) for curve in curves(HEALTHY[name])] == [[]] * 30


@pytest.mark.parametrize("name", COLLAPSED)
def test_a_collapse_is_raised_once_and_stays_open(name):
    for curve in curves(COLLAPSED[name]):
        (alert,) = alerts(curve)
        assert alert.end_step is None and 0.4 <= alert.step / len(curve) <= 0.7


def test_each_beginning_of_a_curve_gives_the_alert_that_the_whole_gives():
    curve = COLLAPSED["at once"](np.arange(300) / 300, np.random.default_rng(0))
    (whole,) = alerts(curve)
    for count in range(1, 300):
        assert [each.key for each in alerts(curve[:count])] == [whole.key] * (count >= whole.seen_step)


def test_a_recovery_ends_it_and_a_second_fall_is_another():
    first, second = alerts([0.1] * 5 + [0.9] * 45 + [0.1] * 30 + [0.9] * 40 + [math.nan] + [0.1] * 59)
    assert (first.step, second.step, second.end_step) == (51, 122, None) and 81 <= first.end_step <= 90


def test_a_metric_that_should_fall_collapses_upwards():
    (alert,) = alerts([5, 4, 3, 2.5, 2.2, 2.1, 2, 2, 2, 2, 6, 6, 6, 6], "min")
    assert alert.message == "The reward rose from about 2 to 6, and stayed high from step 11 on."
    assert not alerts([5, 4, 3, 2.5, 2.2, 2.1, 2, 2, 2, 2, 2.2, 2.4, 2.5, 2.6, 2.7], "min")


def test_the_last_few_readings_are_enough_once_a_run_has_ended():
    accuracy = [0.3, 0.6, 0.8, 0.85, 0.88, 0.88, 0.88, 0.1, 0.1, 0.1]
    assert not alerts(accuracy) and [each.step for each in alerts(accuracy, has_ended=True)] == [8]


def test_the_step_is_that_of_the_fall_however_noisy_the_level_before_it():
    noise = np.random.default_rng(0).normal(0, 5, 300)
    assert [each.step for each in alerts(np.where(np.arange(300) < 99, -20, -900) + noise)] == [100]


def test_a_metric_that_gets_worse_from_the_start_has_not_collapsed():
    assert not alerts(np.linspace(0.001, 0.4, 200), "min", has_ended=True)


@pytest.mark.parametrize(
    ("nan_steps", "steps"), [(range(60, 101), [60]), (range(1, 30), []), (range(60, 63), [])]
)
def test_a_reward_that_turns_nan_and_stays_so_has_collapsed(tmp_path, nan_steps, steps):
    logs.write_run(
        tmp_path, 1, 100, change=lambda _, n: {"metrics": {"reward": math.nan if n in nan_steps else 0.5}}
    )
    assert [each.step for each in logs.snapshot(tmp_path).alerts] == steps


def rl(rank, step):
    return {
        "loss": 30 if step == 70 else 1,
        "metrics": {"reward": min(step / 30, 0.9) if step <= 100 else 0.1},
    }


def test_it_is_seen_across_a_restart_and_bears_on_the_verdict_and_the_checkpoint(tmp_path):
    ended = logs.write_run(tmp_path, 1, 100, change=rl, end=None)
    logs.append(tmp_path / "rank0.jsonl", logs.record("checkpoint", ended, step=100, path="good.pt"))
    ended = logs.write_run(tmp_path, 1, 150, first=101, began=ended + 5, change=rl)
    logs.append(tmp_path / "rank0.jsonl", logs.record("checkpoint", ended, step=150, path="bad.pt"))
    run = logs.snapshot(tmp_path)
    assert [(each.kind, each.step, each.attempt) for each in run.alerts] == [("metric_collapse", 101, 1)]
    assert verdict_of(run) == (
        "warning",
        "Finished at step 150. The reward fell from about 0.9 to 0.1, and stayed low from step 101 on.",
    )
    assert run.checkpoint.path == "good.pt" and not logs.snapshot(tmp_path, at=105).alerts


def test_the_alerts_follow_the_chosen_metric(tmp_path):
    logs.write_run(tmp_path, 1, 150, change=rl)
    assert [each.kind for each in logs.snapshot(tmp_path, metric=MetricChoice("loss")).alerts] == [
        "loss_spike"
    ]


@pytest.mark.parametrize("name", ["rewad", "lr"])
def test_a_choice_without_readings_or_a_goal_leaves_the_reward_judged(tmp_path, name):
    logs.write_run(tmp_path, 1, 150, change=rl)
    assert [each.kind for each in logs.snapshot(tmp_path, metric=MetricChoice(name)).alerts] == [
        "metric_collapse"
    ]
