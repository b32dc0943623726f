from datetime import datetime, timezone

import pytest

from tests.parsers.reading import read


@pytest.mark.parametrize(
    "stamp",
    [
        "2024-03-04 15:06:07",
        "[2024-03-04T15:06:07Z]",
        "03/04/2024 03:06:07 PM",
        "2024-03-04T17:06:07.000+02:00",
    ],
)
def test_a_timestamp_gives_the_readings_time_and_no_metric(stamp):
    log = read(f"{stamp} step 1 loss 2.0\n")
    assert log.times == {(0, "loss"): {1: datetime(2024, 3, 4, 15, 6, 7, tzinfo=timezone.utc).timestamp()}}
