from tests.logs import T0, append, record, write_run
from tests.tui.driving import driven, opened


@driven
async def test_only_the_last_of_two_equal_failures_shows_the_last_attempts_evidence(tmp_path):
    for attempt in range(2):
        last = write_run(tmp_path, 1, 5, began=T0 + 100 * attempt, end=None)
        error = {
            "type": "KeyError",
            "message": "'label'",
            "traceback": f"in attempt_{attempt}\nKeyError: 'label'",
        }
        append(tmp_path / "rank0.jsonl", record("end", last, status="failed", error=error))
    async with opened(tmp_path, size=(120, 40)) as screen:
        await screen.sees("FAILED")
        await screen.press("5", then="in attempt_1")
        await screen.press("up", "up", then="2 of 4")
        assert "╭ failure" in screen.text and "in attempt_1" not in screen.text
