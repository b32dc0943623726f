"""Reading logs that no longer grow: a large job, ten times the size, the ceiling and the first frame."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.figures import at_most, note
from benchmarks.made_up import loss_at, start_line, step_line, write_evaluation, write_history, write_profiles
from benchmarks.programs import DMON, Cost, Screen, on_screen, run_to_end
from benchmarks.text_logs import megatron
from dmon.model.memory_limit import MEMORY_CEILING_BYTES

REPEATS = 3
BARE_DECODE = """
import msgspec, pathlib, sys
decode = msgspec.json.Decoder().decode_lines
for path in pathlib.Path(sys.argv[1]).iterdir():
    decode(path.read_bytes())
"""
# `--scale 6` measures the real ceiling, with up to 2 GB of logs at a time.
CEILING_SCALE, LONG_PATIENCE_S = 1 / 6, 900
WITH_CEILING = """
import os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
from dmon.model import memory_limit
memory_limit.MEMORY_CEILING_BYTES = int(sys.argv.pop(1))
from tui.cli import main
sys.exit(main())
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
    at_most("CPU time against the bare decode", ours.cpu_s / bare.cpu_s, 1.7, "x")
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
    """The ceiling shrinks with the logs, each of which is long enough to reach it."""
    scale *= CEILING_SCALE
    limit, steps = MEMORY_CEILING_BYTES * scale, round(1.2e6 * scale)

    def peak_mb(*paths: Path) -> tuple[float, str]:
        with on_screen(sys.executable, "-c", WITH_CEILING, int(limit), *paths) as screen:
            screen.wait_until(lambda: screen.step and "LOADING" not in screen.line(0), LONG_PATIENCE_S)
            screen.wait_until(
                lambda: len(paths) == 1 or f" {len(paths)} runs " in screen.text, LONG_PATIENCE_S
            )
            for key in "321":
                screen.child.send(key)
                screen.watch(1)
            return screen.cost.peak_mb, screen.text

    def chain(folder: Path) -> None:
        for job in range(4):
            resumed = f"Resuming from checkpoint ckpt/checkpoint-{job * 2 * steps}\n" * bool(job)
            _write_prints(folder / f"slurm-{job + 1}.out", resumed, job * 2 * steps + 1, 2 * steps)

    def sweep(folder: Path) -> list[Path]:
        for run in range(6):
            write_history(folder / f"run{run}", 2, steps // 2)
        return sorted(folder.iterdir())

    write_history(scratch / "small", 2, 10)
    floor_mb, folder = peak_mb(scratch / "small")[0], scratch / "job"
    note(f"a ceiling of {limit / 1e6:.0f} MB; a screen with a tiny run takes {floor_mb:.0f} MB")
    jobs: dict[str, Callable[[], object]] = {
        "128 ranks": lambda: write_history(folder, 128, steps // 16, beats=True),
        "8 ranks": lambda: write_history(folder, 8, steps, 0.1),
        "one printed log": lambda: _write_prints(folder / "train.log", "", 1, 12 * steps),
        "stacks": lambda: write_evaluation(folder, 32, steps // 100),
        "profiles": lambda: write_profiles(folder, round(2048 * scale), 40),
        "a chain of 4 jobs": lambda: chain(folder),
        "6 runs overlaid": lambda: sweep(folder),
    }
    for title, write in jobs.items():
        paths = written if isinstance(written := write(), list) else [folder]
        size_mb = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6
        used_mb, text = peak_mb(*paths)
        assert "To save memory" in text, text
        at_most(
            f"{title}, {size_mb:,.0f} MB of log: peak above that", (used_mb - floor_mb) * 1e6 / limit, 1, "x"
        )
        shutil.rmtree(folder)


def _write_prints(path: Path, opening: str, first: int, steps: int) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        file.write(opening)
        file.writelines(
            f"step {step} loss {loss_at(step):.4f} lr 0.0003\n" for step in range(first, first + steps)
        )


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
