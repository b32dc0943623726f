"""The latest step and loss of a large run, from the ends of a few of its files, while the rest loads."""

import math
import time
from dataclasses import replace

import numpy as np

from dmon import catalog
from dmon.catalog import Query
from dmon.discovery.files import RunFiles
from dmon.model.curve import EMPTY_CURVE, Curve
from dmon.snapshot import Snapshot

# Spread over the run's files, so that the last rank, which has the loss under pipeline parallelism, is in.
FILES_READ = 4


def preview(files: RunFiles, query: Query) -> Snapshot | None:
    """None if those ends hold no training lines. It has no alerts or diagnosis: those need the whole log."""
    logs = [file for file in files.current.files if file.role == "log"]
    logs = [file for file in logs if file.rank is not None] or logs
    picked = np.linspace(0, len(logs) - 1, min(FILES_READ, len(logs))).round().astype(int)
    query = replace(query, hang_after=math.inf)
    few = replace(files, files=tuple(logs[index] for index in picked), jobs=(), companions=())
    opened = catalog.open_run(few, query, "ends")
    opened.run.refresh(time.time())
    if not opened.run.has_training:
        return None
    run = opened.snapshot(time.time())
    # A step that the reader counts up itself, line by line or epoch by epoch, needs the lines in between.
    counted = run.step_unit == "reading"
    return replace(
        run,
        step=None if counted else run.step,
        loss=_end_of(run.loss),
        eval_loss=EMPTY_CURVE,
        headline=run.headline and replace(run.headline, curve=_end_of(run.headline.curve)),
        other_evaluation=None,
        memory=EMPTY_CURVE,
        throughput=None,
        tokens=None,
        eta_s=None,
        ranks=(),
        alerts=(),
        events=(),
        diagnosis=None,
        notices=(),
        bad_lines=0,
    )


def _end_of(curve: Curve) -> Curve:
    """What follows the skipped middle, which is the widest gap."""
    return curve[int(np.diff(curve.step).argmax()) + 1 :] if len(curve) > 1 else curve
