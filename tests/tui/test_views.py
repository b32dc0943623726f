import math
import random
import re
import time

import pytest

from dmon.live import ReplayOptions
from tests.logs import GIB, append, record, start, write_run
from tests.tui.driving import driven, opened


def live_run(folder, ranks=2, steps=30, **more):
    return write_run(folder, ranks, steps, **{"began": time.time() - steps, "end": None, **more})


def one_more_step(folder, step, ranks=2, **fields):
    for rank in range(ranks):
        append(
            folder / f"rank{rank}.jsonl", record("step", time.time(), step=step, **{"loss": 1.25, **fields})
        )


@driven
async def test_waits_for_a_folder_then_follows_its_run_and_its_late_ranks(tmp_path):
    async with opened(tmp_path / "logs") as screen:
        await screen.sees("appear.")
        run = tmp_path / "logs/gpt"
        append(run / "rank0.jsonl", start(0, 2, time.time(), total_steps=9))
        await screen.sees("STARTING")
        append(run / "rank1.jsonl", start(1, 2, time.time(), host="late-node"))
        one_more_step(run, 1, ram_bytes=GIB)
        await screen.sees(
            lambda text: all(each in text for each in ("late-node", "step 1 / 9", "loss 1.250", "(no GPU)"))
        )
        assert "VRAM" not in screen.text


@driven
async def test_a_new_run_is_announced_and_opened_only_when_the_shown_one_is_over(tmp_path):
    live_run(tmp_path / "first")
    async with opened(tmp_path) as screen:
        await screen.sees(" first ")
        live_run(tmp_path / "second")
        await screen.sees("A new run has begun: second")
        assert screen.text.startswith(" first ")
        for rank in range(2):
            append(tmp_path / f"first/rank{rank}.jsonl", record("end", time.time(), status="finished"))
        await screen.sees(lambda text: text.startswith(" second "))


@driven
async def test_a_new_alert_rings_the_bell_once_and_an_old_one_does_not(tmp_path):
    live_run(tmp_path, change=lambda rank, step: {"loss": math.nan} if step == 5 else None)
    async with opened(tmp_path) as screen:
        rung = []
        screen.app.bell = lambda: rung.append(True)
        await screen.sees("1 alert on the way")
        for step in (31, 32):
            one_more_step(tmp_path, step, loss=math.nan)
            await screen.sees(f"step {step}")
        assert "became NaN at step 31" in screen.text
        assert rung == [True]


@driven
async def test_the_cursor_gives_values_and_the_axis_follows_the_keys(tmp_path):
    write_run(tmp_path, 1, 40, change=lambda rank, step: {"loss": 100 - step})
    async with opened(tmp_path, size=(120, 30)) as screen:
        await screen.sees("loss 60.00")
        await screen.press("left", "left", "left", then="at step 38")
        assert "loss 62.00" in screen.text
        await screen.press("+", "l", "s", then="zoomed, log, smoothed")
        await screen.press("x", then="by time")
        await screen.press("x", then=lambda text: "by tokens" in text and "100k" in text)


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
async def test_evidence_keeps_a_frames_file_and_function_when_its_path_is_long(tmp_path):
    frame = f'  File "/{"deep/" * 30}loader.py", line 88, in load_shard'
    (tmp_path / "job.out").write_text(f"Traceback (most recent call last):\n{frame}\nKeyError: 1\n")
    async with opened(tmp_path) as screen:
        await screen.sees("deep/loader.py:88 in load_shard")


@driven
async def test_evidence_of_one_long_line_keeps_its_end(tmp_path):
    (tmp_path / "job.out").write_text("[" + "'--flag', " * 60 + "] exits with return code = -9\n")
    async with opened(tmp_path) as screen:
        await screen.sees("exits with return code = -9")


@driven
async def test_the_odd_rank_of_1024_shows_in_the_grid_at_80_by_24(tmp_path):
    write_run(tmp_path, 1024, 2, change=lambda rank, step: {"loss": 9 if rank == 1001 else 2})
    async with opened(tmp_path) as screen:
        await screen.sees("FINISHED")
        await screen.press("2", "o", "o", then="loss by host")
        grid = "".join(screen.text.split("\n")[3:-4])
        assert (grid.count("▄"), grid.count("↑")) == (1023, 1)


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
async def test_a_live_run_is_scrubbed_back_and_rejoined(tmp_path):
    live_run(tmp_path)
    async with opened(tmp_path) as screen:
        await screen.sees("step 30")
        await screen.press(",", then="step 29")
        one_more_step(tmp_path, 31)
        await screen.press(",", then="step 28")
        await screen.press("}", then="step 31")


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
        assert "--lr=0.27" in screen.text
        assert "seed" not in screen.text
        await screen.press("o", "o", "o", "o", "enter", then=lambda text: text.startswith(" run17 "))
        await screen.press("r", then="30 runs")
        await screen.press(
            "down", "space", "escape", then=lambda text: re.search(r"loss: run17 1.000  run1[68] 2.000", text)
        )


@driven
async def test_two_paths_are_laid_over_each_other(tmp_path):
    write_run(tmp_path / "a", 1, 5, change=lambda rank, step: {"loss": 1})
    write_run(tmp_path / "b", 1, 9, change=lambda rank, step: {"loss": 2})
    async with opened(tmp_path / "a", tmp_path / "b") as screen:
        await screen.sees("loss: a 1.000  b 2.000")


HOSTILE = "[bold red]x[/] [/nope] \x1b]0;title\x07\x1b[2J\x9b31m\x07\u202e漢字"


@pytest.mark.parametrize("ascii_only", [False, True])
@driven
async def test_text_from_logs_stays_text_in_every_view(tmp_path, ascii_only):
    folder = tmp_path / HOSTILE.replace("/", "")
    last = write_run(
        folder, 2, 9, end=None, host=HOSTILE, argv=[HOSTILE], change=lambda r, s: {"metrics": {HOSTILE: 1}}
    )
    error = {"type": "E", "message": HOSTILE, "traceback": HOSTILE}
    append(folder / "rank1.jsonl", record("end", last + 1, status="failed", error=error))
    (folder / "rank0.out").write_text(HOSTILE + "\n")
    async with opened(tmp_path, size=(160, 40), ascii_only=ascii_only) as screen:
        await screen.sees("FAILED")
        for key, shown in {
            "1": "evidence",
            "2": "rank",
            "3": "metrics",
            "4": "following",
            "5": "events",
            "r": "1 run",
        }.items():
            await screen.press(key, then=shown)
            assert "[bold red]x[" in screen.text
            assert all(char.isprintable() for char in screen.text.replace("\n", ""))
            assert screen.text.isascii() or not ascii_only


KEYS = [
    *"12345rslx+-0HLgoOnNefaA<>,.[]{}?/jk",
    "space",
    "enter",
    "escape",
    "tab",
    "up",
    "down",
    "left",
    "right",
]
KEYS += ["pageup", "pagedown", "home", "end", "backspace"]


@pytest.mark.parametrize("seed", range(2))
@driven
async def test_random_keys_clicks_and_sizes_during_live_updates_never_crash(tmp_path, seed):
    chance = random.Random(seed)
    odd = [0, -1, 1e308, -1e308, 1e-320, math.nan, math.inf, 2.5]
    live_run(tmp_path / "run", 3, gpus=True, total_steps=500)
    (tmp_path / "run/rank0.out").write_text("hello\n" * 50)
    (tmp_path / "plain.log").write_text("step 1 loss 1.0\nstep 2 loss 1.0\n")
    async with opened(tmp_path, tmp_path / "run") as screen:
        await screen.sees("RUNNING")
        for step in range(31, 71):
            fields = {
                name: chance.choice(odd) for name in ("loss", "tokens", "step_s", "wait_s", "vram_bytes")
            }
            one_more_step(tmp_path / "run", step, 3, **fields, metrics={"m": chance.choice(odd)})
            width, height = chance.choice([(40, 10), (41, 13), (80, 24), (200, 60)])
            await screen.pilot.resize_terminal(width, height)
            for key in chance.choices(KEYS, k=12):
                screen.app.simulate_key(key)
            await screen.pilot.click(offset=(chance.randrange(width), chance.randrange(height)))
            await screen.sees(lambda _, full=[width] * height: screen.line_widths == full)
        assert screen.app.is_running
