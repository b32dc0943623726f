import pytest

from tests.parsers.reading import read

START = "loss 2.5e-01 | 1.5k tok/s | step 100\n"


@pytest.mark.parametrize(
    "last", ["loss 1", "loss 1.5", "loss 1.5e-01 | 1.5", "loss 1.5e-01 | 1.5k tok/s | step 10"]
)
def test_a_torn_last_line_gives_nothing(last):
    assert read(START + last).comparable() == read(START).comparable()


@pytest.mark.parametrize(
    "text",
    [
        "step 1 loss 2.25\nstep 2 loss 1.5",
        "step 1 loss 2.25 tok/s 1000\nstep 2 loss 1.5 tok/s 900",
        "step,loss,acc\n1,2.25,0.5\n2,1.5,",
    ],
)
def test_a_whole_last_line_needs_no_newline(text):
    assert read(text).get() == {1: 2.25, 2: 1.5}
