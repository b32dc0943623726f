import re

from tests.logs import write_run
from tests.tui.driving import driven, opened


@driven
async def test_the_picker_lists_a_sweep_sorts_it_and_overlays(tmp_path):
    for n in range(30):
        argv = ["train.py", "--seed", "0", "--lr", f"0.{n + 10}"]
        write_run(
            tmp_path / f"run{n:02}", 1, 3, argv=argv, change=lambda rank, step, n=n: {"loss": abs(n - 17) + 1}
        )
    async with opened(tmp_path, size=(120, 40)) as screen:
        await screen.sees("FINISHED")
        await screen.press("r", then="30 runs")
        assert "lr=0.27" in screen.text
        assert "seed" not in screen.text
        await screen.press("enter", then=lambda text: text.startswith(" run17 "))
        await screen.press("r", then="30 runs")
        await screen.press(
            "down", "space", "escape", then=lambda text: re.search(r"loss: run17 1.000  run1[68] 2.000", text)
        )
