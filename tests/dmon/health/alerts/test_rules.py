import math
import random
import time

import pytest

from dmon import catalog
from dmon.catalog import Query
from tests.logs import GIB, observe, snapshot, write_run


def alerts(folder, at=None):
    return [(alert.kind, alert.rank, alert.step, alert.end_step) for alert in snapshot(folder, at).alerts]


def slow(slow_ranks, since, until=math.inf, by=0.1, step_s=1.0, data=False):
    """All ranks' steps grow alike. Only the waits tell who is slow."""
    noise = random.Random(0)

    def change(rank, step):
        if since <= step < until:
            is_slow = rank in slow_ranks
            wait, loading = noise.uniform(0.02, 0.04) + by * (not is_slow), 0.01 + by * (is_slow and data)
            return {"step_s": (1 + by) * step_s, "wait_s": wait * step_s, "data_s": loading * step_s}
        return None

    return change


@pytest.mark.parametrize("step_s", [0.002, 30.0])
@pytest.mark.parametrize(("data", "why"), [(True, "data loader"), (False, "compute is slow")])
def test_a_rank_10_percent_slower_is_found_within_100_steps(tmp_path, step_s, data, why):
    write_run(tmp_path, 4, 500, step_s=step_s, change=slow({2}, 133, 350, step_s=step_s, data=data))
    assert alerts(tmp_path, at=132) == []
    assert alerts(tmp_path, at=233) == [("straggler", 2, 133, None)]
    assert alerts(tmp_path) == [("straggler", 2, 133, 350)]
    assert why in snapshot(tmp_path).alerts[0].message


def test_a_straggler_explains_the_slowdown_and_names_the_throttling(tmp_path):
    def change(rank, step):
        return {
            **(slow({1}, 100, by=0.6)(rank, step) or {}),
            "gpu": {"throttle": ["thermal"] * (rank == 1 and step >= 100)},
        }

    write_run(tmp_path, 3, 300, gpus=True, change=change)
    assert alerts(tmp_path) == [("straggler", 1, 100, None), ("gpu_throttle", 1, 100, None)]
    assert "throttled (thermal)" in snapshot(tmp_path).alerts[0].message


def test_a_slow_host_is_named_when_its_slowest_rank_changes(tmp_path):
    write_run(tmp_path, 24, 120, change=slow(range(8, 16), 1, by=0.3))
    (alert,) = snapshot(tmp_path).alerts
    assert alert.message.startswith("Host node02")
    assert 8 <= alert.rank < 16


def test_nan_names_its_first_rank_only_if_the_others_were_still_finite(tmp_path):
    write_run(tmp_path / "one", 3, 60, change=lambda r, s: {"loss": math.nan} if s >= 30 + (r != 2) else None)
    write_run(tmp_path / "all", 3, 60, change=lambda r, s: {"loss": math.inf} if 30 <= s < 32 else None)
    assert alerts(tmp_path / "one") == [("nan_loss", 2, 30, None)]
    assert alerts(tmp_path / "all") == [("nan_loss", None, 30, 32)]
    assert (snapshot(tmp_path / "one").diagnosis.rank, snapshot(tmp_path / "all").diagnosis) == (2, None)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda r, s: {"loss": 6} if 300 <= s < 304 else None, ("loss_spike", None, 300, 304)),
        (lambda r, s: {"loss": 12} if (r, s) == (1, 300) else None, ("loss_spike", 1, 300, 301)),
        (lambda r, s: {"step_s": 1.5} if 203 <= s < 401 else None, ("slowdown", None, 203, 401)),
        (lambda r, s: {"step_s": 3, "data_s": 2} if 201 <= s < 401 else None, ("data_stall", None, 201, 401)),
        (
            lambda r, s: {"gpu": {"used_bytes": 79 * GIB}} if 200 <= s < 300 else None,
            ("vram_high", None, 200, 300),
        ),
        (
            lambda r, s: {"gpu": {"throttle": ["hardware"]}} if r and 200 <= s < 300 else None,
            ("gpu_throttle", 1, 200, 300),
        ),
    ],
    ids=["spike", "spike on one rank", "slowdown", "data stall", "vram high", "throttle"],
)
def test_a_lasting_condition_is_one_alert_with_a_start_and_an_end(tmp_path, change, expected):
    write_run(tmp_path, 2, 500, gpus=True, change=change)
    assert alerts(tmp_path) == [expected]


def test_growing_memory_says_how_many_steps_are_left(tmp_path):
    write_run(tmp_path, 2, 300, gpus=True, change=lambda r, s: {"vram_bytes": (60 + r * s / 50) * GIB})
    (alert,) = snapshot(tmp_path).alerts
    assert (alert.kind, alert.rank, alert.end_step) == ("vram_growth", 1, None)
    assert any(f"full in {left} steps" in alert.message for left in (699, 700))


@pytest.mark.parametrize("seed", range(3))
def test_warm_up_pauses_noise_and_a_power_cap_raise_nothing(tmp_path, seed):
    noise = random.Random(seed)
    durations = [20.0, 3.0] + [noise.uniform(0.85, 1.15) + 25 * (step % 100 == 0) for step in range(3, 1501)]

    def change(rank, step):
        return {
            "step_s": durations[step - 1],
            "wait_s": noise.expovariate(20),
            "data_s": 4.0 if step % 250 == 1 else 0.01,
            "loss": (0.3 + 2 * math.exp(-step / 80)) * noise.lognormvariate(0, 0.35),
            "vram_bytes": (60 - 20 * math.exp(-step / 15) + noise.random()) * GIB,
            "gpu": {"throttle": ["power_cap"]},
        }

    write_run(tmp_path, 4, 1500, gpus=True, change=change)
    assert alerts(tmp_path) == []


def test_a_live_watch_raises_the_alerts_that_a_replay_shows(tmp_path):
    def change(rank, step):
        spike = {"loss": 9} if step in (250, 900) else {"loss": math.nan} if step == 620 else {}
        return {**(slow({0}, 400, 700)(rank, step) or {}), **spike, **({"step_s": 2} if step > 1000 else {})}

    write_run(tmp_path / "whole", 2, 1200, end=None, change=change)
    lines = {
        name: (tmp_path / "whole" / name).read_text().splitlines(True)
        for name in ("rank0.jsonl", "rank1.jsonl")
    }
    (tmp_path / "live").mkdir()
    opened = None
    for first in range(0, 1201, 53):
        for name, its in lines.items():
            with (tmp_path / "live" / name).open("a") as file:
                file.writelines(its[first : first + 53])
        query = Query((tmp_path / "live",))
        opened = opened or catalog.open_run(catalog.find(query).runs[0], query, "follow")
        opened.run.refresh(opened.run.last_write + 1 if first else 0.0)
        for log in opened.run.logs:
            log.next_poll = 0
        live = opened.snapshot(time.time())
        replayed = snapshot(tmp_path / "whole", at=live.step).alerts
        assert [alert.key for alert in live.alerts] == [alert.key for alert in replayed]
    assert live.alerts == observe(tmp_path / "whole").snapshot(0).alerts
    assert len(live.alerts) == 5


def test_a_loss_that_climbs_steadily_is_no_spike(tmp_path):
    write_run(tmp_path, 1, 60, change=lambda rank, step: {"loss": step + 0.5})
    assert alerts(tmp_path) == []


def test_the_waits_of_a_few_warm_up_steps_say_nothing_of_the_steps_that_log_none(tmp_path):
    """As with a CUDA graph, whose replays have no `wait_s`."""

    def change(rank, step):
        return {"wait_s": 0.5 * rank if step <= 3 else None}

    write_run(tmp_path, 2, 200, change=change)
    assert alerts(tmp_path) == []


def test_alerts_go_on_after_a_lasting_change_of_level(tmp_path):
    def change(rank, step):
        loss = 2 + (step >= 300) + 30 * (step in (600, 1900))
        return {"loss": loss, "step_s": 1 if step <= 300 else 1.5 if step <= 700 else 6}

    write_run(tmp_path, 1, 2000, change=change)
    assert alerts(tmp_path) == [
        ("loss_spike", None, 300, 1300),
        ("slowdown", None, 301, 1321),
        ("loss_spike", None, 600, 601),
        ("slowdown", None, 701, 1721),
        ("loss_spike", None, 1900, 1901),
    ]
    assert alerts(tmp_path, at=1299)[0] == ("loss_spike", None, 300, None)
    assert "still" not in snapshot(tmp_path, at=1299).alerts[0].message
    assert snapshot(tmp_path).alerts[0].history.endswith("at step 1,300, and became the usual level.")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("usual", [0.0, 0.01])
def test_a_curve_that_often_jumps_raises_next_to_no_spikes_but_a_far_larger_one(tmp_path, seed, usual):
    noise = random.Random(seed)

    def change(rank, step):
        return {"loss": 50 if step == 4000 else usual + (noise.random() < 0.02) * noise.expovariate(2)}

    write_run(tmp_path, 1, 5000, change=change)
    assert len(alerts(tmp_path)) <= 10
    assert sum(step > 1000 for _, _, step, _ in alerts(tmp_path)) <= 3
    assert ("loss_spike", None, 4000, 4001) in alerts(tmp_path)


def test_a_jump_that_stays_is_raised_however_many_spikes_came_before(tmp_path):
    write_run(tmp_path, 1, 600, change=lambda _, step: {"loss": 7 if step % 100 == 0 or step > 450 else 2})
    assert [step for _, _, step, _ in alerts(tmp_path, at=469)] == [100, 200, 300]
    assert alerts(tmp_path)[3:] == [("loss_spike", None, 451, None)]


@pytest.mark.parametrize(("step", "rank"), [(200, 3), (301, None)], ids=["thinned", "newest"])
@pytest.mark.parametrize("loss", [4, 40])
def test_a_step_that_one_rank_of_eight_has_reported_is_a_spike_only_if_the_mean_would_be(
    tmp_path, step, rank, loss
):
    write_run(tmp_path, 8, 301, end=None, change=lambda r, s: {"loss": loss} if (r, s) == (3, step) else None)
    for path in set(tmp_path.iterdir()) - {tmp_path / "rank3.jsonl"}:
        lines = path.read_text().splitlines(True)
        path.write_text("".join(lines[:step] + lines[step + 1 :]))
    assert [alert[:3] for alert in alerts(tmp_path)] == [("loss_spike", rank, step)] * (loss == 40)
