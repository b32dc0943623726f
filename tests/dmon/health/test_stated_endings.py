import pytest

from tests.logs import snapshot

CAUGHT = (
    'Traceback (most recent call last):\n  File "t.py", line 9, in main\n    push()\nValueError: no token\n'
)


def read(tmp_path, steps, ending):
    lines = "".join(f"step {n}/20 loss 2.{99 - n}\n" for n in range(1, steps + 1))
    (tmp_path / "job.log").write_text(lines + ending)
    return snapshot(tmp_path / "job.log")


@pytest.mark.parametrize("steps", [8, 20])
def test_a_line_that_states_a_failure_is_the_evidence(tmp_path, steps):
    run = read(tmp_path, steps, "Training finished with exit code 3\n")
    assert (run.state, run.diagnosis.evidence[0].line) == ("failed", steps + 1)


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        (f"Training finished\n{CAUGHT}", "failed"),
        (CAUGHT, "failed"),
        (f"{CAUGHT}Training finished\n", "finished"),
    ],
)
def test_a_traceback_after_the_last_step_stands_if_it_is_the_last_output(tmp_path, ending, state):
    assert read(tmp_path, 20, ending).state == state
