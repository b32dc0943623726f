"""Made-up jobs for load: logs in the harness's format, and a writer that keeps them growing."""

import json
import math
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# As the harness has them.
BEAT_S, GPU_EVERY_S = 2.0, 5.0
_random = random.Random(0)


def loss_at(step: int) -> float:
    return 2 + 2 * math.exp(-step / 5000) + _random.random() / 20


def start_line(rank: int, ranks: int, when: float) -> str:
    return (
        f'{{"event":"start","v":1,"time":{when:.3f},"rank":{rank},"world_size":{ranks},'
        f'"host":"node{rank // 8:04}","pid":{1000 + rank},"gpu_uuid":"u{rank}"}}\n'
    )


def step_line(step: int, when: float, step_s: float) -> str:
    return (
        f'{{"event":"step","time":{when:.3f},"step":{step},"loss":{loss_at(step):.6f},"lr":0.0003,'
        f'"tokens":4096,"step_s":{step_s:.6f},"data_s":{step_s / 100:.6f},'
        f'"wait_s":{step_s * (1 + _random.random()) / 50:.6f},"vram_bytes":64424509440}}\n'
    )


def signs_of_life(rank: int, step: int, when: float, step_s: float) -> str:
    """The heartbeat and the GPU's reading, where they fall due with this step."""
    text = ""
    if step % max(round(BEAT_S / step_s), 1) == 0:
        text += f'{{"event":"beat","time":{when:.3f},"step":{step},"collectives":{step},"out_bytes":0}}\n'
    if step % max(round(GPU_EVERY_S / step_s), 1) == 0:
        text += (
            f'{{"event":"gpu","time":{when:.3f},"index":{rank % 8},"uuid":"GPU-u{rank}",'
            '"used_bytes":66571993088,"total_bytes":85899345920,"util_pct":97,"temp_c":61,"power_w":612.5}\n'
        )
    return text


def write_history(
    folder: Path, ranks: int, steps: int, step_s: float = 1.0, beats: bool = False, ago_s: float = 0.0
) -> int:
    """A job whose last step was this long ago. Returns its size in bytes."""
    folder.mkdir(parents=True)
    began = time.time() - steps * step_s - ago_s
    # Formatting is slow, so ranks take turns with a few series. A prime, so that no host repeats another.
    series = [
        [step_line(step, began + step * step_s, step_s) for step in range(1, steps + 1)]
        for _ in range(min(ranks, 3))
    ]
    size = 0
    for rank in range(ranks):
        lines = series[rank % len(series)]
        if beats:
            lines = [
                line + signs_of_life(rank, step, began + step * step_s, step_s)
                for step, line in enumerate(lines, 1)
            ]
        size += (path := folder / f"rank{rank}.jsonl").write_text(
            start_line(rank, ranks, began) + "".join(lines)
        )
        os.utime(path, (time.time() - ago_s,) * 2)
    return size


def write_evaluation(folder: Path, ranks: int, beats: int) -> None:
    """A job that has evaluated for this many heartbeats, each with 30 frames that no other one has."""
    write_history(folder, ranks, 100, ago_s=beats * BEAT_S)
    frame = '  File "/opt/lib/python3.11/site-packages/torch/nn/modules/module.py", line {}, in _call_impl\n'
    began = time.time() - beats * BEAT_S
    for rank in range(ranks):
        with (folder / f"rank{rank}.jsonl").open("a") as file:
            for beat in range(beats):
                stack = frame.format(1750) * 29 + frame.format(rank * beats + beat)
                doing = {"step": 100, "phase": "eval", "moving": True, "stack": stack}
                print(json.dumps({"event": "beat", "time": began + beat * BEAT_S, **doing}), file=file)


def write_profiles(folder: Path, ranks: int, records: int) -> None:
    """A job with this many `profile` records on each rank, of 20 lines each."""
    write_history(folder, ranks, records)
    sources = [[number, "train.py", number, "train"] for number in range(20)]
    lines = [[number, "forward", 50.0] for number in range(20)]
    spent = {"steps": 1, "host_s": {"forward": 1.0}, "samples": 30, "sources": sources, "lines": lines}
    began = time.time() - records
    each = (
        {"event": "profile", "time": began + step, "step": step, **spent} for step in range(1, records + 1)
    )
    text = "".join(f"{json.dumps(record)}\n" for record in each)
    for rank in range(ranks):
        with (folder / f"rank{rank}.jsonl").open("a") as file:
            file.write(text)


@contextmanager
def live_job(folder: Path, ranks: int, after_step: int, step_s: float) -> Iterator[dict[int, float]]:
    """Goes on from a history. Gives the monotonic time at which each step began to be written."""
    written: dict[int, float] = {}
    stopped = threading.Event()

    def write() -> None:
        step, due = after_step, time.monotonic()
        while not stopped.wait(max(due - time.monotonic(), 0)):
            step, due, now = step + 1, due + step_s, time.time()
            written[step] = time.monotonic()
            for rank in range(ranks):
                with (folder / f"rank{rank}.jsonl").open("a") as file:
                    file.write(step_line(step, now, step_s) + signs_of_life(rank, step, now, step_s))

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield written
    finally:
        stopped.set()
        writer.join()
