import math
import random
import time

import pytest

from tests.logs import GIB, append, record, start, write_run
from tests.tui.driving import driven, live_run, one_more_step, opened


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
            lambda text: all(each in text for each in ("late-node", "step 1 / 9", "loss 1.250", "1.0 GiB"))
        )
        assert "VRAM" not in screen.text


@driven
async def test_a_new_run_is_announced_and_opened_only_when_the_shown_one_has_ended(tmp_path):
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
        await screen.sees("1 earlier alert")
        for step in (31, 32):
            one_more_step(tmp_path, step, loss=math.nan)
            await screen.sees(f"step {step}")
        assert "became NaN at step 31" in screen.text
        assert rung == [True]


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
