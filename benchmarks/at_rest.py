"""Reading logs that no longer grow: a large job, ten times the size, the ceiling and the first frame."""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.figures import at_most, note
from benchmarks.formats import megatron
from benchmarks.made_up import start_line, step_line, write_history
from benchmarks.programs import DMON, Cost, Screen, on_screen, run_to_end
from dmon.model.memory_limit import MEMORY_CEILING_BYTES

REPEATS = 3
BARE_DECODE = """
import msgspec, pathlib, sys
decode = msgspec.json.Decoder().decode_lines
for path in pathlib.Path(sys.argv[1]).iterdir():
    decode(path.read_bytes())
"""
EMPTY_APP = """
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self):
        yield Static("first frame")
Empty().run()
"""


def status(folder: Path, steps: int) -> Cost:
    cost, printed = run_to_end(DMON, "status", folder)
    assert f"step {steps:,}" in printed, printed
    return cost


def least(costs: list[Cost]) -> Cost:
    return min(costs, key=lambda cost: cost.cpu_s)


def large_job(scratch: Path, scale: float) -> None:
    ranks, folder = int(1024 * scale), scratch / "job"
    note(f"{ranks:,} ranks x 1,000 steps, {write_history(folder, ranks, 1000) / 1e6:.0f} MB")
    pairs = [
        (status(folder, 1000), run_to_end(sys.executable, "-c", BARE_DECODE, folder)[0])
        for _ in range(REPEATS)
    ]
    ours, bare = (least(list(costs)) for costs in zip(*pairs, strict=True))
    note(f"dmon status {ours}; bare msgspec decode {bare}")
    at_most("CPU time against the bare decode", ours.cpu_s / bare.cpu_s, 2.5, "x")
    at_most("peak memory of status", ours.peak_mb, 300, " MB")


def ten_times(scratch: Path, scale: float) -> None:
    def cost_of(ranks: int, steps: int) -> Cost:
        write_history(folder := scratch / "job", ranks, steps)
        cost = least([status(folder, steps) for _ in range(2)])
        shutil.rmtree(folder)
        return cost

    steps = int(2000 * scale)
    floor, base = cost_of(1, 1), cost_of(100, steps)
    note(f"one step of one rank, which is taken off the others: {floor}; 100 ranks x {steps:,} steps: {base}")
    for what, cost in (("steps", cost_of(100, 10 * steps)), ("ranks", cost_of(1000, steps))):
        note(f"ten times the {what}: {cost}")
        at_most(
            f"time for ten times the {what}", (cost.cpu_s - floor.cpu_s) / (base.cpu_s - floor.cpu_s), 12, "x"
        )
        at_most(f"memory for ten times the {what}", cost.peak_mb / base.peak_mb, 10, "x")


def ceiling(scratch: Path, scale: float) -> None:
    ranks, steps = 1024, int(12_000 * scale)
    note(f"{ranks:,} ranks x {steps:,} steps, {write_history(scratch / 'job', ranks, steps) / 1e6:.0f} MB")
    cost, printed = run_to_end(DMON, "status", "--json", scratch / "job")
    (run,) = json.loads(printed)["runs"]
    assert run["loss"]["points"] == steps
    note(f"dmon status {cost}; its notices: {run['notices']}")
    at_most("peak memory against the ceiling", cost.peak_mb * 1e6 / MEMORY_CEILING_BYTES, 1.75, "x")


def first_frame(scratch: Path, scale: float) -> None:
    write_history(scratch / "small", 8, 100)
    write_history(scratch / "large", int(1024 * scale), 1000)
    text_steps = _write_long(scratch / "text" / "train.log", "", megatron, 2e9 * scale)
    harness_steps = _write_long(
        scratch / "long" / "rank0.jsonl",
        start_line(0, 1, 1.75e9),
        lambda step: step_line(step, 1.75e9 + step, 1),
        2e8 * scale,
    )
    for title, name, steps in (
        ("8 ranks x 100 steps", "small", 100),
        (f"{int(1024 * scale):,} ranks x 1,000 steps", "large", 1000),
        (f"one rank's {200 * scale:g} MB", "long", harness_steps),
        (f"a text log of {2 * scale:g} GB", "text", text_steps),
    ):
        pairs = [(_dmon_frame(scratch / name, steps), _empty_frame()) for _ in range(REPEATS + 2)]
        (wall, cpu), (empty_wall, empty_cpu) = (
            [median(column) for column in zip(*side, strict=True)] for side in zip(*pairs, strict=True)
        )
        note(
            f"{title}: {cpu:.2f} s of CPU in {wall:.2f} s; empty app {empty_cpu:.2f} s in {empty_wall:.2f} s"
        )
        at_most(f"first frame, {title}", cpu / empty_cpu, 2, "x")


def _dmon_frame(folder: Path, steps: int) -> tuple[float, float]:
    with on_screen(DMON, folder) as screen:
        return _time_until(
            screen, lambda: screen.step == steps and "╭ loss " in screen.line(2) + screen.line(3)
        )


def _empty_frame() -> tuple[float, float]:
    with on_screen(sys.executable, "-c", EMPTY_APP) as screen:
        return _time_until(screen, lambda: "first frame" in screen.line(0))


def _time_until(screen: Screen, shown: Callable[[], bool]) -> tuple[float, float]:
    """As things stood when the frame's bytes came, since emulating the terminal takes time too."""
    screen.wait_until(shown)
    return screen.last_came - screen.began, screen.cpu_s_then


def _write_long(path: Path, opening: str, line: Callable[[int], str], size: float) -> int:
    """Returns its last step. Formatting is slow, so one block is written again with other step numbers."""
    path.parent.mkdir()
    block = "".join(map(line, range(7_770_000, 7_780_000)))
    blocks = max(round(size / len(block)), 1)
    with path.open("w") as file:
        file.write(opening)
        for number in range(100, 100 + blocks):
            file.write(block.replace(" 777", f" {number}").replace('"step":777', f'"step":{number}'))
    return (100 + blocks) * 10_000 - 1
