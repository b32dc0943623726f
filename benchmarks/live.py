"""The screen beside a job that is writing, and beside one that is not."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.figures import at_most, note
from benchmarks.made_up import live_job, write_history
from benchmarks.programs import DMON, Screen, on_screen

WATCH_S, SETTLE_S = 20.0, 3.0
KEYS = "2131" * 10


@dataclass(frozen=True)
class Watched:
    core_pct: float
    kb_per_s: float
    # For each step, the seconds from its first byte on disk to the screen.
    delays: list[float]
    key_ms: list[float]
    # Both threads' CPU time until the answer, which is how long a key takes where a core is free.
    key_cpu_ms: list[float]
    peak_mb: float

    def __str__(self) -> str:
        return (
            f"{self.core_pct:.1f}% of a core, {self.kb_per_s:.1f} kB/s, {self.peak_mb:.0f} MB; "
            f"median step {median(self.delays):.2f} s, median key {median(self.key_ms):.0f} ms; "
            f"a key's CPU time: median {median(self.key_cpu_ms):.0f} ms, most {max(self.key_cpu_ms):.0f} ms"
        )


def few_ranks(scratch: Path, scale: float) -> None:
    steps = int(20_000 * scale)
    short, long = (_watch(scratch / "job", 8, history, 0.1) for history in (steps, 10 * steps))
    note(f"8 ranks at 10 steps/s after {steps:,} steps: {short}")
    at_most("slowest step to the screen, 8 ranks", max(short.delays), 1, " s")
    at_most("share of a core, 8 ranks", short.core_pct, 5, "%")
    at_most("to the terminal", short.kb_per_s, 30, " kB/s")
    note(f"after {10 * steps:,} steps: {long}")
    at_most("an update's cost with ten times the history", long.core_pct / short.core_pct, 1.5, "x")


def many_ranks(scratch: Path, scale: float) -> None:
    ranks = int(1024 * scale)
    watched = _watch(scratch / "job", ranks, 1000, 1.0)
    note(f"{ranks:,} ranks at 1 step/s after 1,000 steps, with 256 open files at most: {watched}")
    at_most("slowest step to the screen, many ranks", max(watched.delays), 2, " s")
    at_most("share of a core, many ranks", watched.core_pct, 25, "%")
    at_most(f"slowest of {len(KEYS)} keys", max(watched.key_ms), 100, " ms")


def idle(scratch: Path, scale: float) -> None:
    for ranks, steps in ((8, int(20_000 * scale)), (int(1024 * scale), 1000)):
        write_history(folder := scratch / str(ranks), ranks, steps, beats=True)
        with on_screen(DMON, folder) as screen:
            _wait_for_history(screen, steps)
            # Files are polled less often as their silence lasts.
            screen.watch(3 * WATCH_S if ranks > 8 else SETTLE_S)
            before = screen.cost.cpu_s
            screen.watch(2 * WATCH_S)
            share = (screen.cost.cpu_s - before) / (2 * WATCH_S)
        at_most(f"share of a core, {ranks:,} quiet ranks", share * 100, 1, "%")


def _wait_for_history(screen: Screen, steps: int) -> None:
    screen.wait_until(lambda: screen.step >= steps and "LOADING" not in screen.line(0))


def _watch(folder: Path, ranks: int, steps: int, step_s: float) -> Watched:
    write_history(folder, ranks, steps, step_s, beats=True)
    with live_job(folder, ranks, steps, step_s) as written, on_screen(DMON, folder) as screen:
        _wait_for_history(screen, steps)
        screen.watch(SETTLE_S)
        began, cpu_s, received = time.monotonic(), screen.cost.cpu_s, screen.bytes_received
        delays, shown = [], screen.step
        while (elapsed := time.monotonic() - began) < WATCH_S:
            screen.read()
            delays += [screen.last_came - written[step] for step in range(shown + 1, screen.step + 1)]
            shown = max(shown, screen.step)
        core_pct = 100 * (screen.cost.cpu_s - cpu_s) / elapsed
        kb_per_s = (screen.bytes_received - received) / elapsed / 1000
        key_ms, key_cpu_ms = map(list, zip(*(_press(screen, key) for key in KEYS), strict=True))
        watched = Watched(core_pct, kb_per_s, delays, key_ms, key_cpu_ms, screen.cost.peak_mb)
    shutil.rmtree(folder)
    return watched


def _press(screen: Screen, key: str) -> tuple[float, float]:
    """The milliseconds, of wall and of CPU time, until the footer marks that key's view."""
    screen.watch(0.17)
    pressed, cpu_s = time.monotonic(), screen.cpu_s
    screen.child.send(key)
    screen.wait_until(lambda: screen.marked_tab.startswith(key))
    return (screen.last_came - pressed) * 1000, (screen.cpu_s_then - cpu_s) * 1000
