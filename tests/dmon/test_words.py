"""A figure's unit is chosen after rounding, so that nearly equal values read the same."""

import pytest

from dmon import words
from tests.logs import GIB


@pytest.mark.parametrize(
    ("count", "text"), [(GIB - 2**20, "1023 MiB"), (GIB - 512, "1.0 GiB"), (GIB + 512, "1.0 GiB")]
)
def test_a_size_next_to_a_gib(count, text):
    assert words.size(count) == text


@pytest.mark.parametrize(("value", "text"), [(0.999, "999 ms"), (0.9999, "1 s"), (1.0001, "1 s")])
def test_a_time_next_to_a_second(value, text):
    assert words.seconds(value) == text
