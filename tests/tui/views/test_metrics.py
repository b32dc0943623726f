import re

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


@driven
async def test_the_list_has_current_values_and_a_key_picks_the_headline(tmp_path):
    write_run(
        tmp_path, 2, 9, change=lambda rank, step: {"metrics": {"entropy": step + rank, "reward": -step}}
    )
    async with opened(tmp_path) as screen:
        await screen.sees("╭ reward -9.000  best -1.000 at step 1")
        assert "╭ loss" in screen.text
        await screen.press("m", then=lambda text: re.search(r"│ entropy +9.500│", text))
        assert "╭ loss" in screen.text and "╭ lr" in screen.text
        await screen.press("/", *"entro", "enter", "m", then="│·entropy")
        await screen.press("m", then="│↑entropy")
        await screen.press("1", then="╭ entropy 9.500  best 9.500 at step 9")
        assert re.search(r"1 +node01 +finished +9 +10.00", screen.text)
        await screen.press("3", "m", "1", then="best 1.500 at step 1")
        await screen.press("3", "m", "1", then="╭ reward")
