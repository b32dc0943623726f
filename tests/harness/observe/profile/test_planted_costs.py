"""Real jobs with a planted cost: each phase is within five points, and the top line is the planted one."""

import pytest

from dmon.profile.values import PHASES
from tests.harness.planted import LOOP, close_to, truth
from tests.logs import profile_of, snapshot

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "phase", "function", "text"),
    [
        ({"COST": "loader"}, "data", "decode_jpeg", "while time.perf_counter() < end: pass"),
        ({"COST": "loader", "WORKERS": 1}, "data", "decode_jpeg", "while time.perf_counter() < end: pass"),
        ({"COST": "stray"}, "other", "log_norms", "while time.perf_counter() < end: pass"),
        ({"COST": "layer"}, "forward", "forward", "time.sleep(0.03)"),
        ({"COST": "saving", "STEPS": 300}, "other", "<module>", 'torch.save(state, "state.pt")'),
    ],
    ids=["loader", "workers", "stray", "layer", "saving"],
)
def test_the_shares_and_the_top_line(train, settings, phase, function, text):
    run = train(LOOP, ranks=1, env=settings)
    profile, shares = profile_of(run.run_dir), truth(run)
    assert {name: profile.phases[name] for name in PHASES} == close_to(
        {"sync": 0} | {n: shares[n] for n in PHASES if n != "sync"}
    )
    top = profile.lines[0]
    assert (top.function, top.text, top.wait) == (function, text, "worker" if "WORKERS" in settings else None)
    # The phase also holds the lines around the planted one, and some 150 samples divide it among them.
    least = shares[phase] / 2 if "WORKERS" in settings else shares[phase] - 0.15
    assert least < top.share < shares[phase] + 0.05
    assert profile.phases["checkpoint"] == close_to(shares["other"] if settings["COST"] == "saving" else 0)


def test_the_phases_add_up_to_the_steps(train):
    run = train(LOOP, ranks=1, env={"COST": "stray", "STEPS": 50})
    records = run.records(0, "profile")[1:]
    assert sum(record["steps"] for record in records) == 49
    logged = sum(seconds for record in records for seconds in record["host_s"].values())
    assert logged == pytest.approx(sum(run.column("step_s")[1:]), rel=0.02)


def test_a_slow_rank_is_named_with_its_line(train):
    run = train(LOOP, env={"COST": "rank"})
    profile, slow = profile_of(run.run_dir), truth(run, 1)["data"]
    assert (profile.lines_of_rank, profile.lines[0].function) == (1, "decode_jpeg")
    assert (profile.difference.rank, profile.difference.line.function) == (1, "decode_jpeg")
    assert profile.phases["data"] == close_to((slow + truth(run)["data"]) / 2)
    assert profile_of(run.run_dir, rank=0).lines[0].wait == "ranks"
    (alert,) = (alert for alert in snapshot(run.run_dir).alerts if alert.kind == "straggler")
    assert "more of each step in decode_jpeg (train.py:" in alert.message


def test_stray_python_is_in_the_headline_and_its_heartbeats_do_not_say_data(train):
    run = train(LOOP, ranks=1, env={"COST": "stray", "STEPS": 250})
    assert "of the time is spent in log_norms (train.py:" in snapshot(run.run_dir).hotspot
    phases = [beat["phase"] for beat in run.records(0, "beat")]
    assert phases.count("other") > phases.count("data")
