"""What fills a GPU, on the screen and in `dmon status`, for the recorded run that runs out of it."""

import re

import pytest

import sample_logs
from dmon.catalog import Query
from dmon.live import Monitor, ReplayOptions
from tests.tui.driving import Driver, driven
from tests.tui.reports import runs_of
from tui.screen.app import DmonApp

RUN = sample_logs.FOLDER / "oom"
PARTS = ("weights", "gradients", "optimizer", "rest", "unused", "context", "others", "free")


@pytest.mark.parametrize("size", [(80, 24), (80, 26), (160, 50)])
@driven
async def test_the_overview_has_the_whole_remedy_and_every_part(size):
    app = DmonApp(Monitor(Query((RUN,))))
    async with app.run_test(size=size) as pilot:
        screen = Driver(app, pilot)
        await screen.sees("rank 2's GPU memory at the error")
        assert "batch by tokens." in " ".join(screen.text.split())
        assert re.search(r"optimizer state +19\.2 GiB ━+─", screen.text) and "other processes" in screen.text
        assert re.search(r"✗ +2 +node01 .*failed", screen.text)


@driven
async def test_a_rank_has_its_first_steps_split_in_a_replay_before_the_error():
    app = DmonApp(Monitor(Query((RUN,)), ReplayOptions(at_step=20)))
    async with app.run_test(size=(80, 24)) as pilot:
        screen = Driver(app, pilot)
        await screen.sees("RUNNING")
        assert "at the error" not in screen.text
        await pilot.press("2", "enter")
        await screen.sees("GPU memory after step 1")


def test_the_report_and_the_json_have_it_too(dmon):
    assert re.search(
        r"Rank 2's GPU memory at the error .*\n  weights +9\.6 GiB +12%", dmon("status", RUN).out
    )
    (run,) = runs_of(dmon("status", RUN, "--json"))
    found = run["diagnosis"]["memory"]
    assert (found["reason"], found["rank"], found["split"]) == ("long_batch", 2, run["ranks"][2]["memory"])
    for rank in run["ranks"]:
        assert sum(rank["memory"][f"{part}_bytes"] for part in PARTS) == rank["memory"]["total_bytes"]
    (earlier,) = runs_of(dmon("status", RUN, "--json", "--at", "20"))
    assert [rank["memory"]["requested_bytes"] for rank in earlier["ranks"]] == [None] * 4
