"""Logs the step that a rank fails in, since a script's own check of the loss ends it before `backward`."""

import re
import threading
from typing import Any

from harness.observe.nan import weights
from harness.observe.nan.watch import NanWatch
from harness.tensors import parameters_of

_NOT_FINITE = re.compile(r"nan\b|\binf\b|finite|^assert|^floatingpoint|^systemexit", re.IGNORECASE)


def log(watch: NanWatch, error: BaseException | None) -> None:
    """dmon judges from the error and the output whether a NaN was the reason."""
    recorder, totals = watch.recorder, watch.steps.totals
    drawn = watch.samples.in_flight(totals, watch.loaders.current)
    step: Any = recorder.progress.step + 1, None, None, [], drawn
    record = watch.reporter.fields(step)
    # After any other error the GPU or the other ranks may never answer.
    may_be_nan = error is None or _NOT_FINITE.search(f"{type(error).__name__}: {error}")
    if may_be_nan and watch.on_unfinished and threading.get_ident() == recorder.progress.thread:
        record |= watch.on_unfinished(record, drawn)
    elif may_be_nan:
        are_finite = weights.are_finite(parameters_of(watch.steps.primary and watch.steps.primary()))
        record |= watch.reporter.of_weights(step, are_finite)
    if record["indices"] or "detail" in record:
        recorder.log.write_now("unfinished_step", **record)
