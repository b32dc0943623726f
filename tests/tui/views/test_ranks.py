import re

from tests.logs import append, record, write_run
from tests.tui.driving import driven, opened


@driven
async def test_ranks_sort_and_open(tmp_path):
    write_run(tmp_path, 3, 5, change=lambda rank, step: {"loss": [2, 3, 1][rank]})
    (tmp_path / "rank1.out").write_text("said by rank one\n")
    async with opened(tmp_path) as screen:
        await screen.sees("FINISHED")
        await screen.press("2", "o", "o", "o", "o", "O", then="loss↓")
        assert re.findall(r"^ +(\d) +node01", screen.text, re.M) == ["1", "0", "2"]
        await screen.press("enter", then=lambda text: "said by rank one" in text and "loss 3.000" in text)
        await screen.press("escape", then="loss↓")


@driven
async def test_one_outlier_among_1024_ranks_shows_in_the_grid_at_80_by_24(tmp_path):
    write_run(tmp_path, 1024, 2, change=lambda rank, step: {"loss": 9 if rank == 1001 else 2})
    async with opened(tmp_path) as screen:
        await screen.sees("FINISHED")
        await screen.press("2", "o", "o", then="loss by host")
        grid = "".join(screen.text.split("\n")[3:-4])
        assert (grid.count("▄"), grid.count("↑")) == (1023, 1)


@driven
async def test_the_grid_says_that_it_shows_states_when_the_table_was_sorted_by_gpu(tmp_path):
    write_run(tmp_path, 2, 5, gpus=True)
    async with opened(tmp_path, size=(160, 30)) as screen:
        await screen.sees("FINISHED")
        await screen.press("2", "o", "o", then="gpu↑")
        await screen.press("g", then="state by host")


@driven
async def test_few_ranks_have_their_curves_below_the_table(tmp_path):
    write_run(tmp_path, 3, 40, gpus=True, change=lambda rank, step: {"loss": 1 + 2 * rank + step / 1000})
    async with opened(tmp_path, size=(80, 24)) as screen:
        await screen.sees("FINISHED")
        await screen.press("2", then="rank 0 loss 1.040")
        assert "rank 0 VRAM 60.0/80.0 GiB (torch)" in screen.text
        first_chart = [line[:40] for line in screen.text.split("rank 0 loss")[1].split("└")[0].split("\n")]
        assert sum(bool(re.search("[\u2801-\u28ff]", line)) for line in first_chart) == 3
        await screen.press("down", then="rank 1 loss 3.040")
        await screen.press("l", then="log")


@driven
async def test_with_more_ranks_than_colours_the_chosen_one_is_drawn_within_all(tmp_path):
    write_run(tmp_path, 8, 40, change=lambda rank, step: {"loss": 1 + rank})
    async with opened(tmp_path, size=(120, 40)) as screen:
        await screen.sees("FINISHED")
        await screen.press("2", "end", then="rank 7 loss 8.000")
        assert "all ranks, from lowest to highest" in screen.text
        assert "╭ rank 7 RAM" not in screen.text


@driven
async def test_a_ranks_view_says_what_its_gpu_waits_for(tmp_path):
    last = write_run(tmp_path, 1, 5, gpus=True, end=None)
    host, launched = (f'  File "train.py", line {line}, in <module>' for line in (40, 35))
    beat = record(
        "beat", last + 9, step=5, phase="sync", stack=host, gpu_state="waiting", wait_stack=launched
    )
    append(tmp_path / "rank0.jsonl", beat)
    async with opened(tmp_path) as screen:
        await screen.sees("step 5")
        await screen.press("2", "enter", then="GPU waits for a collective launched at train.py:35")
        assert re.search(r"╭ host's stack .*\n.*40", screen.text)
