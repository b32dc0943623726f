"""Saves that fail, and stops that were planned. tests/harness/checkpoint has real ones."""

# ruff: noqa: F811
import json

import pytest

from tests.commands import dmon  # noqa: F401
from tests.logs import T0, append, record, snapshot, write_run
from tests.tui.driving import driven, opened

FULL = "No space left on device"


def saves(folder, *outcomes):
    """Each is a rank, a step, whether it succeeded, and perhaps a folder."""
    for order, (rank, step, succeeded, *where) in enumerate(outcomes):
        event, path = "checkpoint" if succeeded else "checkpoint_failed", f"/{[*where, 'c'][0]}/{step}.pt"
        fields = {"step": step, "path": path, "error": None if succeeded else FULL}
        append(folder / f"rank{rank}.jsonl", record(event, T0 + step + order / 100, **fields))


def stopped(folder, code, *outcomes):
    last = write_run(folder, 2, 30, end=None)
    saves(folder, *outcomes)
    for rank in (0, 1):
        end = record("end", last + 1, status="stopped", exit_code=code, signal="SIGUSR1")
        append(folder / f"rank{rank}.jsonl", end)


@pytest.mark.parametrize(
    ("outcomes", "alerts"),
    [
        ([(0, 10, True), (0, 20, True)], []),
        ([(0, 10, False), (0, 20, False)], [(None, 10, None)]),
        ([(0, 5, False), (0, 10, True), (0, 20, False)], [(None, 5, 10), (None, 20, None)]),
        ([(0, 10, False), (0, 20, True, "other")], [(None, 10, None)]),
        ([(0, 10, False), (1, 10, False), (0, 20, True)], [(None, 10, 20)]),
        ([(1, 10, False), (0, 10, True), (0, 20, True)], [(1, 10, None)]),
    ],
)
def test_the_alert_lasts_until_the_same_save_succeeds(tmp_path, outcomes, alerts):
    write_run(tmp_path, 2, 30, end=None)
    saves(tmp_path, *outcomes)
    found = snapshot(tmp_path).alerts
    assert [(alert.rank, alert.step, alert.end_step) for alert in found] == alerts
    assert all(alert.kind == "checkpoint_failed" and FULL in alert.message for alert in found)
    assert snapshot(tmp_path, at=4).alerts == ()


def test_a_finished_run_whose_last_save_failed_is_no_all_clear(tmp_path, dmon):
    write_run(tmp_path / "run", 2, 30)
    saves(tmp_path / "run", (0, 30, False))
    assert FULL in dmon("status", "run").out.splitlines()[1]


@pytest.mark.parametrize(
    ("earlier", "words"), [([], "has saved no checkpoint"), ([(0, 10, True)], "last one saved is of step 10")]
)
def test_a_stop_that_could_not_save_says_what_is_left_and_does_not_advise_to_resume(tmp_path, earlier, words):
    stopped(tmp_path, 1, *earlier, (0, 30, False))
    found = snapshot(tmp_path).diagnosis
    assert (found.planned, words in found.message, "Resume" in found.advice) == (False, True, False)


@pytest.mark.parametrize(
    ("code", "outcomes", "is_planned"),
    [
        (75, [(0, 30, True)], True),
        (75, [(0, 10, False), (0, 30, True)], True),
        (75, [(0, 20, True)], False),
        (75, [(0, 30, True), (1, 30, False)], False),
        (0, [(0, 30, True)], False),
    ],
)
def test_a_stop_is_planned_if_it_saved_its_last_step_and_asked_to_go_on(tmp_path, code, outcomes, is_planned):
    stopped(tmp_path, code, *outcomes)
    run = snapshot(tmp_path)
    assert (run.state, run.diagnosis.planned) == ("stopped", is_planned)
    assert run.events[-1].kind == ("planned" if is_planned else "failure")


def test_status_and_wait_say_that_it_was_planned_and_no_hook_runs(tmp_path, dmon, monkeypatch):
    monkeypatch.setattr("dmon.actions.run_waiter.SETTLE_QUIET_S", 0.0)
    stopped(tmp_path / "run", 75, (0, 30, True))
    sentence = "Saved step 30 after SIGUSR1, and stopped as planned."
    assert sentence in dmon("status", "run").out
    assert json.loads(dmon("status", "--json", "run").out)["runs"][0]["diagnosis"]["planned"] is True
    done = dmon("wait", "run", "--on-alert", "echo > called")
    assert (done.code, sentence in done.out, (tmp_path / "called").exists()) == (1, True, False)


@driven
async def test_a_requeued_run_shows_no_failure_on_the_screen(tmp_path):
    stopped(tmp_path, 75, (0, 30, True))
    write_run(tmp_path, 2, 40, first=31, began=T0 + 200)
    async with opened(tmp_path, size=(120, 40)) as screen:
        await screen.sees("FINISHED")
        await screen.press("5", then="stopped as planned")
        assert "‖" in screen.text and "✗" not in screen.text
