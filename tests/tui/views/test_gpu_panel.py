"""The overview shows every GPU's VRAM against its size, and its utilisation, however many there are."""

import math
import random
import re

import pytest

from dmon.live import ReplayOptions
from tests.logs import GIB, T0, append, record, snapshot, write_run
from tests.tui.driving import driven, opened
from tui.draw.lines import width_of
from tui.views.overview import OverviewTab
from tui.views.view import ScreenState


def write_gpus(folder, count, steps=5, **more):
    """The last but one is the fullest, and the last the least busy. torch has reserved 60 GiB on each."""

    def change(rank, step):
        return {"gpu": {count - 2: {"used_bytes": 75 * GIB}, count - 1: {"util_pct": 12}}.get(rank, {})}

    write_run(folder, count, steps, gpus=True, change=change, **more)


@pytest.mark.parametrize(("count", "size"), [(1, (80, 24)), (4, (80, 24)), (8, (80, 24)), (16, (160, 50))])
@driven
async def test_each_of_a_few_gpus_has_a_row_with_a_gauge(tmp_path, count, size):
    write_gpus(tmp_path, count)
    async with opened(tmp_path, size=size, replay=ReplayOptions(at_step=5)) as screen:
        await screen.sees("VRAM (driver)")
        rows = re.findall(r"^ +(\d+) +node.* (\d\d)\.0/80\.0 GiB ━{3,}─+ +(\d+)%", screen.text, re.M)
        expected = [(str(rank), "62", "97") for rank in range(count - 2)]
        assert rows == [*expected, (str(count - 2), "75", "97"), (str(count - 1), "62", "12")][-count:]


@pytest.mark.parametrize(("count", "size"), [(16, (80, 24)), (64, (160, 50)), (256, (240, 80))])
@driven
async def test_more_gpus_than_rows_get_a_gauge_each(tmp_path, count, size):
    write_gpus(tmp_path, count)
    async with opened(tmp_path, size=size) as screen:
        await screen.sees(f"{count} GPUs  VRAM (driver) in GiB, and util")
        gauges = re.findall(r"(\d+) ━+─+ (\d\d)[.0]*/80[.0]* +(\d+)%", screen.text)
        assert [int(rank) for rank, _, _ in gauges] == list(range(count))
        assert [gauge[1:] for gauge in gauges[-3:]] == [("62", "97"), ("75", "97"), ("62", "12")]


@pytest.mark.parametrize("ascii_only", [False, True])
@pytest.mark.parametrize("count", [64, 2048])
@driven
async def test_among_many_gpus_the_fullest_and_the_least_busy_stand_out(tmp_path, count, ascii_only):
    write_gpus(tmp_path, count)
    async with opened(tmp_path, ascii_only=ascii_only) as screen:
        await screen.sees(f"fullest: rank {count - 2} 75.0/80.0 GiB")
        assert f"least busy: rank {count - 1} 12%" in screen.text
        vram, util = (re.search(rf"^. {name} (.*).$", screen.text, re.M)[1] for name in ("VRAM", "util"))
        full, low = "#." if ascii_only else "▇▂"
        assert (vram.count(full), util.count(low)) == (1, 1)
        assert re.findall(r"^ +(\d+) +node", screen.text, re.M)[-2:] == [str(count - 2), str(count - 1)]
        assert not ascii_only or (screen.text.isascii() and "?" not in screen.text.replace("? help", ""))


@driven
async def test_a_failure_keeps_its_evidence_and_its_gpus_at_80_by_24(tmp_path):
    write_gpus(tmp_path, 8, end=None)
    error = {"type": "KeyError", "message": "'label'", "traceback": "KeyError: 'label'"}
    append(tmp_path / "rank2.jsonl", record("end", T0 + 6, status="failed", error=error))
    async with opened(tmp_path) as screen:
        await screen.sees("╭ evidence")
        assert "75/80" in screen.text or "75.0/80.0" in screen.text
        assert "12%" in screen.text
        assert re.search(r"^✗ +2 +node01", screen.text, re.M)


@driven
async def test_a_replay_shows_the_readings_of_its_moment(tmp_path):
    write_run(tmp_path, 1, 20, gpus=True, change=lambda rank, step: {"gpu": {"used_bytes": step * GIB}})
    async with opened(tmp_path, replay=ReplayOptions(at_step=12)) as screen:
        await screen.sees("10.0/80.0 GiB")


@driven
async def test_an_unknown_size_or_utilisation_shows_as_unknown(tmp_path):
    missing = [{}, {"total_bytes": None}, {"util_pct": None}, {"used_bytes": None}]
    write_run(tmp_path, 4, 5, gpus=True, change=lambda rank, step: {"gpu": missing[rank]})
    async with opened(tmp_path) as screen:
        await screen.sees(lambda text: re.search(r"VRAM \(driver\) +util +VRAM \(torch\)", text))
        assert re.findall(r"(\S+/\S+) GiB (━?)\S* +(\S+) +60\.0 GiB", screen.text) == [
            ("62.0/80.0", "━", "97%"),
            ("62.0/?", "", "97%"),
            ("62.0/80.0", "━", "-"),
            ("?/80.0", "", "97%"),
        ]


@driven
async def test_without_sensors_the_figure_is_named_as_torchs(tmp_path):
    write_run(tmp_path, 100, 5, change=lambda rank, step: {"vram_bytes": (9 if rank == 77 else 3) * GIB})
    async with opened(tmp_path) as screen:
        await screen.sees("100 GPUs  VRAM (torch)")
        assert "100 unknown" in screen.text
        assert "fullest: rank 77 9.0/? GiB" in screen.text
        assert "driver" not in screen.text
        assert "least busy" not in screen.text


@driven
async def test_recorded_gpus_beside_a_plain_log_go_by_host_and_index(tmp_path):
    (tmp_path / "job.out").write_text("step 1 loss 2.0\nstep 2 loss 1.0\n")
    for node in range(8):
        for index in range(8):
            sensors = {"used_bytes": (70 if (node, index) == (5, 3) else 9) * GIB, "total_bytes": 80 * GIB}
            append(
                tmp_path / f"gpus-n{node}.jsonl", record("gpu", T0, host=f"n{node}", index=index, **sensors)
            )
    async with opened(tmp_path) as screen:
        await screen.sees("fullest: n5:3 70.0/80.0 GiB")
        assert "64 GPUs" in screen.text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [3, 12, 70])
def test_any_readings_are_drawn_within_the_screen(tmp_path, count):
    chance = random.Random(count)
    odd = [None, 0, -1, 1e-300, 1e308, math.nan, math.inf, 80 * GIB]

    def change(rank, step):
        gpu = {name: chance.choice(odd) for name in ("used_bytes", "total_bytes", "util_pct")}
        return {"vram_bytes": chance.choice(odd), "gpu": gpu}

    write_run(tmp_path, count, 25, gpus=True, change=change)
    for step in range(5, 30, 5):
        run = snapshot(tmp_path, at=step)
        for width, height in ((40, 14), (80, 21), (200, 30)):
            lines = OverviewTab(ScreenState(None, None)).render(run, width, height)
            assert len(lines) == height
            assert max(map(width_of, lines)) == width
