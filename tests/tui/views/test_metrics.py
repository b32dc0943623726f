from tests.logs import write_run
from tests.tui.driving import driven, opened


@driven
async def test_metrics_filter_and_draw(tmp_path):
    write_run(
        tmp_path, 2, 9, change=lambda rank, step: {"metrics": {"router/entropy": step + rank, "acc": 0.5}}
    )
    async with opened(tmp_path) as screen:
        await screen.sees("FINISHED")
        await screen.press("3", "/", *"entro", "enter", then="router/entropy 9.500")
        assert "acc" not in screen.text
        await screen.press("/", *"qq", "enter", then="No metric matches 'qq'")
