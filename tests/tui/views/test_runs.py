import re

import pytest

from tests.logs import write_run
from tests.sweeps import write_sweep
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
        await screen.press("down", "space", "escape", then="loss: lr=0.27 1.000  lr=0.26 2.000")
        await screen.press(
            "r", "o", "o", "o", "o", "O", then=lambda text: re.search(r"loss↓.*\n.*lr=0.1 ", text)
        )


@driven
async def test_the_leaderboard_is_offered_and_is_whole_at_80_columns(tmp_path):
    async with opened(write_sweep(tmp_path / "sweep")) as screen:
        await screen.sees("Press r for their leaderboard")
        await screen.press("r", "down", "down", then="8 runs, by best eval loss")
        await screen.press("home", "down", "down", then="share-c-with-a-long-end.out")
        assert re.search(r"3  lr=3e-4 bs=16  overfit +100 +2.200 +40 +2.800", screen.text)
        assert re.search(r"-  lr=1e-3 bs=16  failed", screen.text) and "* 1 run ranked on less" in screen.text
        assert len(set(re.findall(r"lr=\S+ bs=\d+", screen.text))) == 8 and "Press r" not in screen.text


@driven
async def test_a_lone_run_beside_another_log_gets_no_offer(tmp_path):
    write_run(tmp_path / "run", 1, 3)
    (tmp_path / "pip.log").write_text("Installing\n")
    async with opened(tmp_path) as screen:
        await screen.sees("FINISHED")
        assert not screen.app.state.update.has_other_runs


@driven
async def test_twenty_overlaid_runs_have_a_legend_whose_cursor_highlights_and_opens_one(tmp_path):
    async with opened(write_sweep(tmp_path / "sweep", sizes=(16, 32, 64, 128, 256))) as screen:
        await screen.press("r", then="20 runs, by")
        await screen.press("a", then="of 20 runs")
        legend = re.findall(r"││([a-z]) (lr=\S+ bs=\d+) +(\S+) +(\S+)", screen.text)
        assert legend[0] == ("a", "lr=1e-4 bs=16", "2.000", "2.000")
        assert len({label for _, label, *_ in legend}) == len(legend) >= 16
        await screen.press(*["down"] * 6, then="loss: lr=1e-4 bs=64 0.5000")
        assert re.search(r"││  run +eval +loss", screen.text)
        # Its letter marks its curve, so that it needs no colour.
        chart = screen.text.split("╭ eval")[1].split("╭ loss")[0].splitlines()[1:]
        assert sum(line.split("││")[0].count("g") for line in chart) == 4
        await screen.press("3", then="loss: lr=1e-4 bs=64 0.5000")
        await screen.press("1", "enter", then=lambda text: "╭ loss 0.5000" in text)


@pytest.mark.parametrize("size", [(40, 10), (60, 16), (72, 12), (200, 60), (12, 6)])
@driven
async def test_an_overlay_draws_the_reward_at_any_size(tmp_path, size):
    for run in range(9):
        lines = (f"step {n} loss 0.1 reward {n * run / 100}\n" for n in range(1, 11))
        (tmp_path / f"{run}.log").write_text("".join(lines))
    async with opened(*sorted(tmp_path.iterdir()), size=size) as screen:
        await screen.sees(lambda _: len(screen.app.state.update.overlay) == 8)
        await screen.press("home", then="" if size[0] < 40 else "reward: 8.log 0.8000")
        assert screen.app.state.update.overlay_board.ranked_by == "recent reward"
