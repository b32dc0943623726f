"""A note says how the job differs from one process. It is shown, and is no alert."""

import pytest

from tests.logs import T0, append, record, write_run
from tests.tui.driving import driven, opened
from tests.tui.reports import runs_of

NORM, SUM = "BatchNorm sees one rank's samples.", "The loss is a [b]sum\x1b[31m."


@pytest.fixture
def noted(tmp_path):
    """Two attempts. Both note BatchNorm, and the second a sum too."""
    folder = tmp_path / "logs/run"
    write_run(folder, steps=10, end="stopped")
    append(folder / "rank0.jsonl", record("note", T0 + 1.5, step=1, message=NORM))
    write_run(folder, steps=20, first=11, began=T0 + 100)
    append(folder / "rank0.jsonl", record("note", T0 + 101.5, step=11, message=NORM))
    append(folder / "rank0.jsonl", record("note", T0 + 105.5, step=15, message=SUM))
    return folder


def test_status_lists_each_note_once_and_the_run_stays_healthy(dmon, noted):
    (run,) = runs_of(dmon("status", noted, "--json"))
    assert run["notes"] == [{"step": 1, "message": NORM}, {"step": 15, "message": SUM}]
    assert (run["state"], run["alerts"], run["diagnosis"], run["bad_lines"]) == ("finished", [], None, 0)
    assert f"Notes:\n  step 1: {NORM}\n  step 15: The loss is a [b]sum.\n" in dmon("status", noted).out
    assert dmon("wait", noted).code == 0


def test_an_earlier_moment_has_only_the_notes_up_to_it(dmon, noted):
    (run,) = runs_of(dmon("status", noted, "--json", "--at", 13))
    assert run["notes"] == [{"step": 1, "message": NORM}]


@driven
async def test_the_overview_points_to_the_notes_and_a_replay_can_go_back_to_one(noted):
    async with opened(noted) as screen:
        await screen.sees("2 notes: press 5")
        assert " i The loss is a [b]sum." in screen.text
        await screen.press("5", then=NORM)
        await screen.press("home", "down", then="╭ note")
        await screen.press("enter", then="1 note: press 5")
        assert f" i {NORM}" in screen.text
