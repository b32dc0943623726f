"""The profile's view."""

import pytest

from tests.logs import T0, append, record, write_profile, write_run
from tests.tui.driving import driven, opened


def slow_run(folder, ranks):
    def change(rank, step):
        return step > 100 and ({"data": 0.46} if rank == ranks - 1 else {"sync": 0.48})

    write_run(folder, ranks, 200)
    write_profile(folder, ranks, 200, change=change)


@driven
async def test_keys_choose_the_time_span_and_the_rank(tmp_path):
    slow_run(tmp_path, 3)
    async with opened(tmp_path) as screen:
        await screen.sees("Finished")
        await screen.press("6", then="Steps 1-200 on 3 ranks took 1.23 s each")
        await screen.press("w", then="rank 2 (node01) works 31% of a step longer")
        assert "top lines of rank 2" in screen.text
        await screen.press("right", then="Steps 131-200 on rank 0")
        assert "sync 33%" in screen.text


@pytest.mark.parametrize("size", [(40, 10), (60, 16), (80, 24), (200, 60)])
@driven
async def test_it_fills_any_screen_and_source_text_stays_text(tmp_path, size):
    write_run(tmp_path, 1, 20)
    sources = [[0, "a.py", 1, "f", "[red]x\x1b[2J\n表"]]
    fields = {"host_s": {"forward": 1, "backward": 1}, "sources": sources, "lines": [[0, "forward", 9]]}
    append(tmp_path / "rank0.jsonl", record("profile", T0 + 20, step=20, steps=19, **fields))
    async with opened(tmp_path, size=size) as screen:
        await screen.sees("Finished")
        await screen.press("6", then="f (a.py:1)")
        assert set(screen.line_widths) == {size[0]} and "\x1b" not in screen.text
        assert size[0] < 60 or "[red]x" in screen.text


@driven
async def test_a_plain_log_says_how_to_get_a_profile(tmp_path):
    (tmp_path / "job.log").write_text("".join(f"step {n} loss {1 / n:.3f}\n" for n in range(1, 20)))
    async with opened(tmp_path) as screen:
        await screen.sees("step 19")
        await screen.press("6", then="dmon run")
