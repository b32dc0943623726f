"""Made-up logs of jobs that continue each other, and of one job's several sources."""

import json
import math
import os
import random
import time
from datetime import datetime, timezone

from dmon import catalog
from dmon.catalog import Query
from tests import logs

TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-09-21T10:00:00 DUE TO TIME LIMIT ***\n"
CRASH = 'Traceback (most recent call last):\n  File "t.py", line 3, in <module>\nKeyError: 1\n'


def loss_at(step, seed=0, level=2.0):
    return level + 6 * math.exp(-step / 80) + random.Random(f"{seed} {step}").gauss(0, 0.03)


def steps_of(first, last):
    return range(first, last + 1, 5)


def lines(first, last, at=None, *, total=400, seed=None, level=2.0, more="", counted_from=0):
    """A line every five steps, and a step a second from the time `at`. Without that, they have no times."""
    text = ""
    for step in steps_of(first, last):
        if at is not None:
            text += f"{datetime.fromtimestamp(logs.T0 + at + step - first, timezone.utc):%F %T} "
        of_total = f"/{total}" if total else ""
        loss = loss_at(step, at if seed is None else seed, level)
        text += f"step {step - counted_from}{of_total} | loss {loss:.4f}{more}\n"
    return text


def write(folder, files, modified=None):
    """By default all at one time, as copies are."""
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (modified or time.time(),) * 2)


def write_events(folder, steps, at=0, *, seed=0, shift=0, pid=1, host="n1", **others):
    """The loss and other tags, as functions of the step, at a step a second."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    began = logs.T0 + at
    with (folder / f"events.out.tfevents.{began:.0f}.{host}.{pid}.0").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=began, file_version="brain.Event:2").SerializeToString())
        for step in steps:
            values = {"train/loss": loss_at(step, seed)} | {tag: of(step) for tag, of in others.items()}
            summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
            event = Event(wall_time=began + step - steps[0], step=step + shift, summary=summary)
            writer.write(event.SerializeToString())


def trainer_state(losses, total=400):
    history = [{"loss": loss, "step": step, "epoch": step / 100} for step, loss in losses.items()]
    return json.dumps({"best_metric": None, "log_history": history, "max_steps": total}, indent=2)


def joined(folder, **query):
    """The names of each run's parts."""
    runs = catalog.find(Query((folder,), **query)).runs
    return sorted([part.name for part in run.parts or [run]] for run in runs)
