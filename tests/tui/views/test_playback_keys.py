from dmon.live import ReplayOptions
from tests.logs import append, record, write_run
from tests.tui.driving import driven, live_run, one_more_step, opened


@driven
async def test_a_replay_plays_steps_seeks_and_jumps(tmp_path):
    write_run(
        tmp_path, 2, 300, total_steps=300, change=lambda rank, step: {"loss": 30} if step == 200 else None
    )
    append(tmp_path / "rank0.jsonl", record("checkpoint", 1_790_000_100, step=100, path="c.pt"))
    async with opened(tmp_path, replay=ReplayOptions(at_step=50)) as screen:
        await screen.sees("step 50 /")
        await screen.press(".", ".", ",", then="step 51 /")
        await screen.press("a", then="jumped from")
        assert "step 200 /" in screen.text
        await screen.press("5", "up", "enter", then="step 100 /")
        await screen.pilot.click(offset=(11 + 44, 22))
        await screen.sees("step 269 /")
        await screen.press(">", ">", "space", then="FINISHED")


@driven
async def test_a_live_run_rewinds_and_returns_to_live(tmp_path):
    live_run(tmp_path)
    async with opened(tmp_path) as screen:
        await screen.sees("step 30")
        await screen.press(",", then="step 29")
        one_more_step(tmp_path, 31)
        await screen.press(",", then="step 28")
        await screen.press("}", then="step 31")
