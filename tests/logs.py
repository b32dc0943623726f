"""Made-up logs in the harness's format, for what real jobs cannot give here: GPUs, many hosts, long runs."""

import json
import math
import random
import time
from collections import Counter

from dmon import catalog
from dmon.actions.status import run_report, strict
from dmon.catalog import Query
from dmon.model.timeline import LATEST, moment_at_step
from dmon.profile.values import ProfileRequest

GIB = 2**30
T0 = 1_790_000_000.0


def append(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(strict(record)) + "\n" for record in records)


def record(event, time, **fields):
    return {
        "event": event,
        "time": time,
        **{name: value for name, value in fields.items() if value is not None},
    }


def start(rank, world_size, time=T0, **fields):
    fields = {"host": f"node{rank // 8 + 1:02}", "pid": 1000 + rank, **fields}
    return record("start", time, v=1, rank=rank, world_size=world_size, **fields)


def write_run(
    folder, ranks=2, steps=50, *, first=1, began=T0, step_s=1.0, change=None, end="finished", **more
):
    """A healthy run, or one more attempt of it. `change(rank, step)` gives the fields that differ.

    Returns the time of its last step. `gpus=True` adds GPU readings, `skew` maps ranks to their clocks'
    errors, and the other arguments go into the start records, as values or as functions of the rank.
    """
    gpus, skew = more.pop("gpus", False), more.pop("skew", {})
    now = began
    for rank in range(ranks):
        noise, now, off = random.Random(rank), began, skew.get(rank, 0)
        fields = {name: value(rank) if callable(value) else value for name, value in more.items()}
        records = [start(rank, ranks, now + off, **({"gpu_uuid": f"u{rank}"} if gpus else {}), **fields)]
        for step in range(first, steps + 1):
            reading = {
                "loss": round(2 + 8 * math.exp(-step / 60) + noise.gauss(0, 0.05), 4),
                "lr": 3e-4,
                "tokens": 4096,
                "step_s": step_s,
                "data_s": 0.01 * step_s,
                "wait_s": noise.uniform(0.02, 0.04) * step_s,
                **({"vram_bytes": 60 * GIB} if gpus else {"ram_bytes": GIB}),
                **((change(rank, step) if change else None) or {}),
            }
            gpu = reading.pop("gpu", {})
            now += reading["step_s"] or step_s
            records.append(record("step", now + off, step=step, **reading))
            if gpus and step % 5 == 0:
                sensors = {
                    "used_bytes": 62 * GIB,
                    "total_bytes": 80 * GIB,
                    "util_pct": 97,
                    "temp_c": 61,
                    **gpu,
                }
                records.append(record("gpu", now + off, index=rank % 8, uuid=f"GPU-u{rank}", **sensors))
        append(
            folder / f"rank{rank}.jsonl", *records, *([record("end", now + off, status=end)] if end else [])
        )
    return now


def observe(path, **query):
    return catalog.read_one_run(Query((path,), **query))


def snapshot(path, at=None, later_s=0.0, **query):
    """The run as it stood at a step, or this long after its last record."""
    opened = observe(path, **query)
    return opened.snapshot(
        opened.run.last_write + later_s, LATEST if at is None else moment_at_step(opened.run, at)
    )


def report(opened):
    return strict(run_report(opened.run, opened.snapshot(time.time())))


SOURCES = [
    [0, "/code/train.py", 31, "train", "loss = model(batch)"],
    [1, "/code/train.py", 33, "train", "loss.backward()"],
    [2, "/code/train.py", 34, "train", "optimizer.step()"],
    [3, "/code/data.py", 40, "decode_jpeg", "image = Image.open(path).convert('RGB')"],
    [4, "/code/train.py", 38, "log_norms", "norms = [float(p.norm()) for p in model.parameters()]"],
]
SOURCE_OF_PHASE = {"forward": 0, "backward": 1, "sync": 1, "optimizer": 2, "data": 3, "other": 4}
USUAL_PHASES = {"data": 0.01, "forward": 0.3, "backward": 0.6, "sync": 0.03, "optimizer": 0.05, "other": 0.01}


def write_profile(folder, ranks=2, steps=50, *, every=10, change=None, began=T0):
    """Adds `profile` records to a run. `change(rank, step)` gives the seconds of the phases that differ."""
    for rank in range(ranks):
        records = []
        for last in range(every, steps + 1, every):
            spent = Counter()
            for step in range(last - every + 1, last + 1):
                spent.update(USUAL_PHASES | ((change(rank, step) if change else None) or {}))
            lines = [[SOURCE_OF_PHASE.get(phase, 4), phase, round(s * 1000)] for phase, s in spent.items()]
            fields = {"host_s": spent, "lines": lines, "sources": None if records else SOURCES}
            records.append(
                record("profile", began + last, step=last, steps=every, samples=33 * every, **fields)
            )
        append(folder / f"rank{rank}.jsonl", *records)


def profile_of(path, at=None, **request):
    opened = observe(path)
    moment = LATEST if at is None else moment_at_step(opened.run, at)
    return opened.snapshot(opened.run.last_write, moment, profile=ProfileRequest(**request)).profile
