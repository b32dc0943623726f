"""The log's times are the GPU's. Each is compared with what the same job measured with events of its own."""

import re
from statistics import median

import pytest

from dmon.model.curve import RECENT_STEPS
from tests.gpu.loops import LOOP, MODES, TOKENS
from tests.logs import snapshot

# Long beside the delays of a busy machine's scheduler.
WORK_S, LAG_S = 0.15, 0.045
CASES = [(mode, every, device) for mode in MODES for every, device in ((1, "cuda"), (50, "cuda"), (1, "cpu"))]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "every", "device"), CASES)
def test_the_speed_and_the_stragglers_excess_are_true(train, mode, every, device):
    env = {"MODE": mode, "EVERY": every, "DEVICE": device, "WORK_S": WORK_S, "LAG_S": LAG_S, "STEPS": 62}
    run = train(LOOP, env=env)
    found, true_s = snapshot(run.run_dir), run.result()["step_s"]
    for rank in range(2):
        ratios = [
            logged / true
            for logged, true in zip(run.column("step_s", rank)[1:], run.result(rank)["step_s"], strict=True)
        ]
        assert median(abs(ratio - 1) for ratio in ratios) < 0.05
    assert found.throughput.job == pytest.approx(2 * TOKENS / median(true_s[-RECENT_STEPS:]), rel=0.1)
    (alert,) = (alert for alert in found.alerts if alert.kind == "straggler")
    assert alert.rank == 1 and "its compute is slow" in alert.message
    excess = int(re.search(r"(\d+)% slower", alert.message)[1]) / 100
    assert excess == pytest.approx(LAG_S / (median(true_s[:60]) - LAG_S), rel=0.25)


@pytest.mark.parametrize(("work_s", "data_s"), [(0.12, 0.06), (0.01, 0.1)], ids=["hidden", "stall"])
def test_only_the_time_for_which_the_gpu_waits_for_data_counts(train, work_s, data_s):
    env = {"MODE": "harness", "EVERY": 50, "WORK_S": work_s, "DATA_S": data_s, "STEPS": 25}
    run = train(LOOP, ranks=1, env=env)
    share = median(run.column("data_s")) / median(run.result()["step_s"])
    assert share < 0.1 if work_s > data_s else share > 0.5


def test_each_step_reaches_the_log_while_the_gpu_works_on_the_next_ones(train):
    """The host has launched them all, and the last one's kernel outlasts the test."""
    source = """
        import harness
        model = mlp().cuda()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), X.cuda()
        counter = torch.zeros((), device="cuda")
        for step in range(8):
            kernel(600 if step == 7 else 0.2)
            model(x).square().mean().backward()
            optimizer.step()
            harness.log(count=counter.add_(1), double=counter.half() * 2)
        Path("launched").touch()
        torch.cuda.synchronize()
    """
    with train.started(source, ranks=1) as run:
        run.until(lambda: len(run.records(0, "metrics")) == 7 and (run.folder / "launched").exists())
    assert [each["metrics"] for each in run.records(0, "metrics")] == [
        {"count": step, "double": 2 * step} for step in range(1, 8)
    ]
    # A record's time is when the GPU ended the step.
    times, durations = run.column("time"), run.column("step_s")
    assert len(times) == 7 and times[-1] - times[1] == pytest.approx(sum(durations[2:]), rel=0.01)


def test_steps_that_the_gpu_has_yet_to_run_when_the_script_ends_are_logged(train):
    source = """
        model = mlp().cuda()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), X.cuda()
        for step in range(5):
            kernel(0.2)
            model(x).square().mean().backward()
            optimizer.step()
    """
    losses = train(source, ranks=1).column("loss")
    assert len(losses) == 5 and losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("mode", MODES[1:])
def test_observing_adds_no_synchronisation_and_no_context(train, gpus, mode):
    gpus.need_simulator("a count of synchronisations")
    source = f"import harness{LOOP}report(syncs=synchronizations(), contexts=contexts(), loss=loss.item())"
    source = source.replace("    optimizer.step()\n", "    optimizer.step()\n    harness.log(own=loss)\n")
    env = {"MODE": mode, "EVERY": 50, "STEPS": 20}
    assert train(source, env=env).results() == train(source, env=env, plain=True).results()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"MODE": "fsdp2", "SIM_SLOWDOWN": "1,2,1"}, "its compute is slow"),
        ({"MODE": "ddp", "LATE_DATA_S": 0.2}, "it waits for its data loader"),
    ],
    ids=["slow GPU", "slow loader"],
)
def test_a_straggler_among_three_is_named_with_its_cause(train, env, why):
    run = train(LOOP, ranks=3, env=env | {"EVERY": 50, "WORK_S": 0.1, "STEPS": 62})
    (alert,) = snapshot(run.run_dir).alerts
    assert (alert.kind, alert.rank) == ("straggler", 1) and why in alert.message
