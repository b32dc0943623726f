"""Decides whether a run whose loss or gradients are not finite has diverged for good."""

from collections.abc import Iterator

import numpy as np

from dmon.health.alerts.blocks import BLOCK
from dmon.health.failure.causes import ADVICE
from dmon.health.results import Alert, Diagnosis, Evidence
from dmon.model.curve import Curve, finite_median
from dmon.model.run_at import RunAt
from parsers import names

# A loss scaler skips a few steps. What is not finite for this many readings in a row does not come back.
DIVERGED_READINGS = 20
# The same for a log that has ended, where no later reading can come.
DIVERGED_AT_END = 3
# A loss that has fallen by this share shows that the model learns, whatever else the log prints.
LEARNING_SHARE = 0.2


def divergence(at: RunAt, alerts: list[Alert], ended: bool) -> Diagnosis | None:
    for alert in (
        alert for alert in alerts if alert.kind == "nan_loss" and alert.metric and alert.end_step is None
    ):
        if _has_lasted(at, alert, _readings_at_end(at, alert) if ended else DIVERGED_READINGS):
            host = None if alert.rank is None else at.host_of(alert.rank)
            message = f"{alert.message.removesuffix('.')}, and the run has not recovered."
            return Diagnosis(
                "nan_loss", alert.rank, host, message, ADVICE["nan_loss"], (*_evidence(at, alert),)
            )
    return None


def _readings_at_end(at: RunAt, alert: Alert) -> int:
    """One bad batch can explain neither an evaluation that is NaN, nor two readings that are steps apart."""
    if not np.isfinite(at.attempt_curve(at.eval_loss_name).between(alert.step, np.inf).mean[-1:]).all():
        return 1
    steps_apart = np.diff(at.attempt_curve(alert.metric or names.LOSS).step[-2:]).sum() > 1
    return DIVERGED_AT_END - bool(steps_apart or at.run.facts.step_unit == "epoch")


def _has_lasted(at: RunAt, alert: Alert, least: int) -> bool:
    loss = at.attempt_curve(names.LOSS).between(alert.step, np.inf)
    if alert.metric == names.LOSS:
        # The alert also stays open while bad batches come often, with finite losses between them.
        return len(loss) >= least and not np.isfinite(loss.mean[-least:]).any()
    readings = at.attempt_curve(alert.metric or names.LOSS).between(alert.step, np.inf)
    return len(readings) >= least and not _is_learning(loss)


def _is_learning(loss: Curve) -> bool:
    size = min(len(loss) // 2, BLOCK)
    first, last = (finite_median(part.tolist()) for part in (loss.mean[:size], loss.mean[len(loss) - size :]))
    return first is not None and last is not None and 0 < last < (1 - LEARNING_SHARE) * first


def _evidence(at: RunAt, alert: Alert) -> Iterator[Evidence]:
    name = alert.metric or names.LOSS
    rank = next(iter(at.attempt.tables_by_rank(name))) if alert.rank is None else alert.rank
    if source := at.attempt.source_of(rank, name, alert.step):
        path, line, value = source
        yield Evidence(path, line, f"{name} {value} at step {alert.step:,}")
