"""An alert on speed names what has grown."""

import pytest

from tests.logs import snapshot, write_profile, write_run

BEGINS = 206


def message(folder, steps, phases, at=None, ranks=4):
    """`steps` and `phases` are functions of the rank, and give what differs once the trouble begins."""
    write_run(folder, ranks, 400, change=lambda rank, step: step >= BEGINS and steps(rank))
    write_profile(folder, ranks, 400, change=lambda rank, step: step >= BEGINS and phases(rank))
    (alert,) = snapshot(folder, at).alerts
    return alert.message


@pytest.mark.parametrize(
    ("phases", "ending"),
    [
        ({"other": 0.51}, "Each step spends 500 ms more in log_norms (train.py:38)."),
        ({"eval": 0.5}, "Each step spends 500 ms more in log_norms (train.py:38), evaluating."),
        ({"sync": 0.53}, "Each step waits 500 ms longer for other ranks."),
        ({"forward": 0.43, "backward": 0.73, "optimizer": 0.17, "data": 0.13}, "at step 206."),
        ({}, "at step 206."),
    ],
    ids=["a line", "evaluation", "the network", "everything", "nothing"],
)
def test_a_slowdown(tmp_path, phases, ending):
    assert (
        message(tmp_path, lambda rank: {"step_s": 1.5}, lambda rank: phases)
        .partition(" It was")[0]
        .endswith(ending)
    )


@pytest.mark.parametrize("ranks", [2, 100])
def test_a_straggler(tmp_path, ranks):
    def steps(rank):
        return {"step_s": 1.45, **({"data_s": 0.46} if rank == 1 else {"wait_s": 0.48})}

    text = message(tmp_path, steps, lambda rank: {"data": 0.46} if rank == 1 else {"sync": 0.48}, 300, ranks)
    assert text.endswith("its data loader. It spends 31% more of each step in decode_jpeg (data.py:40).")


def test_a_data_stall(tmp_path):
    text = message(tmp_path, lambda rank: {"step_s": 2, "data_s": 1.01}, lambda rank: {"data": 1.01})
    assert text.endswith("Most of that goes to decode_jpeg (data.py:40).")


@pytest.mark.parametrize(("phase", "usual_s"), [("other", 0.01), ("forward", 0.3)])
def test_a_stragglers_compute_is_not_called_slow_when_the_time_goes_elsewhere(tmp_path, phase, usual_s):
    def steps(rank):
        return {"step_s": 1.45, **({} if rank == 1 else {"wait_s": 0.48})}

    text = message(
        tmp_path, steps, lambda rank: {phase: usual_s + 0.45} if rank == 1 else {"sync": 0.48}, 300
    )
    assert "more of each step in" in text
    assert ("its compute is slow" in text) == (phase == "forward")
