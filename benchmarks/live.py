"""The screen beside a job that is writing, and beside one that is not."""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.figures import at_most, note
from benchmarks.file_calls import calls_so_far, counting_calls
from benchmarks.made_up import live_job, write_history
from benchmarks.programs import DMON, Screen, on_screen

WATCH_S, SETTLE_S = 20.0, 3.0
SLOW_OPEN_S = 0.005
KEYS = "2131" * 10


@dataclass(frozen=True)
class Watched:
    core_pct: float
    kb_per_s: float
    # For each step, the seconds from its first byte on disk to the screen.
    delays: list[float]
    # The same until its figures from all ranks are there.
    all_delays: list[float]
    key_ms: list[float]
    # Both threads' CPU time until the answer, which is how long a key takes where a core is free.
    key_cpu_ms: list[float]
    peak_mb: float
    calls: str

    def __str__(self) -> str:
        return (
            f"{self.core_pct:.1f}% of a core, {self.kb_per_s:.1f} kB/s, {self.peak_mb:.0f} MB; "
            f"median step {median(self.delays):.2f} s, median key {median(self.key_ms):.0f} ms; "
            f"a key's CPU time: median {median(self.key_cpu_ms):.0f} ms, most {max(self.key_cpu_ms):.0f} ms; "
            f"all ranks' figures within {max(self.all_delays):.1f} s{self.calls and '; '}{self.calls}"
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
    ranks, steps, folder = int(4096 * scale), 200, scratch / "job"
    watched = _watch(folder, ranks, steps, 1.0)
    note(f"{ranks:,} ranks at 1 step/s after {steps} steps, with 256 open files at most: {watched}")
    at_most("slowest step to the screen, many ranks", max(watched.delays), 1.5, " s")
    at_most("share of a core, many ranks", watched.core_pct, 25, "%")
    at_most(f"slowest of {len(KEYS)} keys", max(watched.key_ms), 100, " ms")
    note(f"one rank's failure, which stops the others, shows after {_failure_s(folder, ranks):.1f} s")
    for open_s in (0.0, SLOW_OPEN_S):
        calls = scratch / "calls"
        watched = _watch(folder, ranks, steps, 1.0, counting_calls(calls, open_s), calls)
        note(f"with its calls counted, and {open_s * 1000:g} ms added to each open: {watched}")
        note(f"slowest step {max(watched.delays):.2f} s, slowest key {max(watched.key_ms):.0f} ms")


def _failure_s(folder: Path, ranks: int) -> float:
    write_history(folder, ranks, 20, beats=True)
    with on_screen(DMON, folder) as screen:
        with live_job(folder, ranks, 20, 1.0):
            _wait_for_history(screen, 20)
            screen.watch(WATCH_S / 2)
        failed = time.monotonic()
        with (folder / f"rank{ranks // 3}.jsonl").open("a") as file:
            print(
                json.dumps({"event": "end", "time": time.time(), "status": "failed", "exit_code": 1}),
                file=file,
            )
        screen.wait_until(lambda: "FAILED" in screen.line(0))
    shutil.rmtree(folder)
    return screen.last_came - failed


def idle(scratch: Path, scale: float) -> None:
    for ranks, steps in ((8, int(20_000 * scale)), (int(4096 * scale), 200)):
        write_history(folder := scratch / str(ranks), ranks, steps, beats=True, ago_s=3600 * (ranks > 8))
        with on_screen(*counting_calls(calls := scratch / "calls"), folder) as screen:
            _wait_for_history(screen, steps)
            screen.watch(SETTLE_S)
            cpu_s, counted = screen.cost.cpu_s, calls_so_far(calls)
            screen.watch(3 * WATCH_S)
            share = (screen.cost.cpu_s - cpu_s) / (3 * WATCH_S)
            note(f"{ranks:,} quiet ranks: {_rates(counted, calls_so_far(calls), 3 * WATCH_S)}")
        at_most(f"share of a core, {ranks:,} quiet ranks", share * 100, 1, "%")


def _rates(before: dict[str, int], after: dict[str, int], seconds: float) -> str:
    return ", ".join(f"{(after[call] - before[call]) / seconds:,.0f} {call}" for call in after) + " a second"


def _wait_for_history(screen: Screen, steps: int) -> None:
    screen.wait_until(lambda: screen.step >= steps and "LOADING" not in screen.line(0))


def _watch(
    folder: Path,
    ranks: int,
    steps: int,
    step_s: float,
    dmon: tuple[object, ...] = (DMON,),
    calls: Path | None = None,
) -> Watched:
    write_history(folder, ranks, steps, step_s, beats=True)
    with live_job(folder, ranks, steps, step_s) as written, on_screen(*dmon, folder) as screen:
        _wait_for_history(screen, steps)
        screen.watch(SETTLE_S)
        began, cpu_s, received = time.monotonic(), screen.cost.cpu_s, screen.bytes_received
        delays, shown, counted = [], screen.step, calls_so_far(calls) if calls else {}
        all_delays, all_shown = [], screen.step_of_all_ranks
        while (elapsed := time.monotonic() - began) < WATCH_S:
            screen.read()
            delays += [screen.last_came - written[step] for step in range(shown + 1, screen.step + 1)]
            whole = screen.step_of_all_ranks
            all_delays += [screen.last_came - written[step] for step in range(all_shown + 1, whole + 1)]
            shown, all_shown = max(shown, screen.step), max(all_shown, whole)
        core_pct = 100 * (screen.cost.cpu_s - cpu_s) / elapsed
        kb_per_s = (screen.bytes_received - received) / elapsed / 1000
        rates = _rates(counted, calls_so_far(calls), elapsed) if calls else ""
        key_ms, key_cpu_ms = map(list, zip(*(_press(screen, key) for key in KEYS), strict=True))
        peak_mb = screen.cost.peak_mb
    shutil.rmtree(folder)
    return Watched(core_pct, kb_per_s, delays, all_delays, key_ms, key_cpu_ms, peak_mb, rates)


def _press(screen: Screen, key: str) -> tuple[float, float]:
    """The milliseconds, of wall and of CPU time, until the footer marks that key's view."""
    screen.watch(0.17)
    pressed, cpu_s = time.monotonic(), screen.cpu_s
    screen.child.send(key)
    screen.wait_until(lambda: screen.marked_tab.startswith(key))
    return (screen.last_came - pressed) * 1000, (screen.cpu_s_then - cpu_s) * 1000
