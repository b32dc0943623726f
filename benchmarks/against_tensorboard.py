"""Opening one event file in dmon and in TensorBoard, until each has shown or served all its scalars."""

import json
import re
import sys
import time
import urllib.request
from pathlib import Path

import psutil

from benchmarks.event_files import event_file
from benchmarks.figures import at_most, note
from benchmarks.made_up import loss_at
from benchmarks.programs import DMON, PATIENCE_S, Cost, on_screen

SCALARS, SPIKES = 8, 20
TENSORBOARD = Path(sys.executable).with_name("tensorboard")
_BRAILLE = re.compile("[⠁-⣿]+")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def measure(scratch: Path, scale: float) -> None:
    steps = int(100_000 * scale)
    apart = steps // SPIKES
    data = event_file(steps, SCALARS, lambda step: 9 if step % apart == apart // 2 else loss_at(step))
    (scratch / "events.out.tfevents.1750000000.host").write_bytes(data)
    note(f"{steps:,} steps x {SCALARS} scalars, {len(data) / 1e6:.0f} MB")
    # The first run of each compiles the modules that it imports late.
    for _ in range(2):
        ours, spikes = in_dmon(scratch)
        one, theirs = in_tensorboard(scratch, steps)
    note(f"dmon {ours}; TensorBoard {theirs} ({one} once it has served the loss alone)")
    at_most("CPU time against TensorBoard", ours.cpu_s / theirs.cpu_s, 0.15, "x")
    at_most("memory against TensorBoard", ours.peak_mb / theirs.peak_mb, 0.15, "x")
    at_most(f"of {SPIKES} one-step spikes, not drawn", abs(SPIKES - spikes), 0, "")


def in_dmon(folder: Path) -> tuple[Cost, int]:
    with on_screen(DMON, folder) as screen:
        screen.wait_until(lambda: screen.step and "LOADING" not in screen.line(0))
        screen.watch(1)
        rows = screen.text.splitlines()
        top = next(row for row, line in enumerate(rows) if "╭ loss" in line)
        # Only spikes reach the upper part of the chart.
        spikes = len(_BRAILLE.findall(rows[top + 8][: rows[top].index("╮")]))
        screen.child.send("3")
        screen.wait_until(lambda: "metric_7" in screen.text)
        screen.watch(1)
        return screen.cost, spikes


def in_tensorboard(folder: Path, steps: int) -> tuple[Cost, Cost]:
    options = ["--host=127.0.0.1", "--port=0", "--load_fast=true", f"--samples_per_plugin=scalars={steps}"]
    with on_screen(TENSORBOARD, "--logdir", folder, *options) as screen:
        screen.wait_until(lambda: "CTRL+C" in screen.text)
        address = re.findall(r"http://127\.0\.0\.1:\d+", screen.text)[0] + "/data/plugin/scalars"
        family = psutil.Process(screen.child.pid).children(recursive=True)
        assert family, "TensorBoard did not start its fast data server."
        # Asking before it has loaded would add to its cost.
        before, deadline = 0.0, time.monotonic() + PATIENCE_S
        while (now := screen.cost.cpu_s) > before + 0.02 and time.monotonic() < deadline:
            before = now
            screen.watch(2)
        costs = []
        for tag in ["train/loss", *(f"train/metric_{index}" for index in range(1, SCALARS))]:
            with _direct.open(f"{address}/scalars?run=.&tag={tag}") as answer:
                assert len(json.load(answer)) == steps
            costs.append(screen.cost)
        for helper in family:
            helper.kill()
        return costs[0], costs[-1]
