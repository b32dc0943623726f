"""`dmon status` on an event file with many tags, and on a Trainer's state with a long history."""

import json
import random
from pathlib import Path

from benchmarks.event_files import event_file
from benchmarks.figures import at_most, note
from benchmarks.made_up import loss_at
from benchmarks.programs import DMON, run_to_end

FEW_TAGS, MANY_TAGS, TRIES = 150, 1500, 3


def many_tags(scratch: Path, scale: float) -> None:
    scalars, costs = int(300_000 * scale), {}
    for tags in (FEW_TAGS, MANY_TAGS):
        (folder := scratch / str(tags)).mkdir()
        (folder / "events.out.tfevents.1750000000.host").write_bytes(
            event_file(scalars // tags, tags, loss_at)
        )
        runs = [run_to_end(DMON, "status", folder) for _ in range(TRIES)]
        costs[tags], printed = min(runs, key=lambda run: run[0].cpu_s)
        assert f"step {scalars // tags:,}" in printed, printed
        note(f"{scalars:,} scalars under {tags:,} tags: {costs[tags]}")
    at_most("CPU time with ten times the tags", costs[MANY_TAGS].cpu_s / costs[FEW_TAGS].cpu_s, 1.5, "x")


def trainer_state(scratch: Path, scale: float) -> None:
    steps, noise = int(310_000 * scale), random.Random(0)
    history = [
        {
            "epoch": 3 * step / steps,
            "grad_norm": noise.random(),
            "learning_rate": 1e-4 * (1 - step / steps),
            "loss": round(loss_at(step), 4),
            "step": step,
        }
        for step in range(1, steps + 1)
    ]
    path = scratch / "trainer_state.json"
    path.write_text(json.dumps({"global_step": steps, "log_history": history, "max_steps": steps}, indent=2))
    cost, printed = run_to_end(DMON, "status", path)
    assert f"Finished at step {steps:,}" in printed, printed
    megabytes = path.stat().st_size / 1e6
    note(f"{steps:,} steps, {megabytes:.0f} MB: {cost}")
    at_most("memory against the file's size", cost.peak_mb / megabytes, 4, "x")
