import re

from tests.tui.driving import driven, live_run, opened


@driven
async def test_output_folds_follows_searches_and_finds_the_error(tmp_path):
    live_run(tmp_path, 3)
    for rank in range(3):
        own = "ValueError: only here\n" * (rank == 1)
        (tmp_path / f"rank{rank}.out").write_text(
            "needle\n" + own + "".join(f"line {n}\n" for n in range(99))
        )
    async with opened(tmp_path) as screen:
        await screen.sees("RUNNING")
        await screen.press("4", then="[ranks 0-2] line 98")
        with (tmp_path / "rank2.out").open("a") as file:
            file.write("later\n")
        await screen.sees(lambda text: re.search(r"\[rank 2\] +later", text))
        await screen.press("/", *"NEEDLE", "enter", then="▸[ranks 0-2] needle")
        await screen.press("e", then=lambda text: re.search(r"▸\[rank 1\] +ValueError", text))
        await screen.press("right", "right", then="rank 1: rank1.out")
        await screen.press("g", then="ValueError")


@driven
async def test_the_error_key_goes_to_the_diagnosed_line_of_a_file_that_ranks_share(tmp_path):
    steps = [f"[rank {rank}] step {step} loss 2.5\n" for step in range(1, 60) for rank in range(2)]
    crash = "[rank1]: RuntimeError: CUDA error: an illegal memory access was encountered\n"
    (tmp_path / "job.out").write_text("".join(["no fatal warnings so far\n", *steps, crash]))
    async with opened(tmp_path) as screen:
        await screen.sees("FAILED")
        await screen.press("4", "left", then="rank 1 (4 of 4)")
        await screen.press("e", then=lambda text: "job.out (1 of 4)" in text and "▸[rank1]: Runtime" in text)
