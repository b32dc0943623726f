"""Runs the rules over what is new in a run, and keeps the alerts that can no longer change."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from dmon.health.alerts import checkpoints, gpus, loss, skipped_updates, speed, straggler
from dmon.health.alerts.blocks import LOOKBACK
from dmon.health.alerts.causes import Causes
from dmon.health.results import Alert
from dmon.model.attempt import Attempt
from dmon.model.run import Run
from dmon.model.run_at import RunAt

# Yields an attempt's alerts. It may skip those that were detected before the step that it is given.
Rule = Callable[[Run, Attempt, float], Iterator[Alert]]
RULES: tuple[Rule, ...] = (
    loss.nan_loss,
    loss.nan_in_checkpoint,
    skipped_updates.skipped_updates,
    loss.loss_spike,
    straggler.straggler,
    speed.slowdown,
    speed.data_stall,
    gpus.vram_growth,
    gpus.vram_high,
    gpus.gpu_throttle,
    checkpoints.checkpoint_failed,
)
# A slowdown that one of these explains is not reported as an alert of its own.
_CAUSES_OF_SLOWDOWN = ("straggler", "data_stall")


class _RuleResults(NamedTuple):
    """One rule's alerts for one attempt. Those detected before the step `settled` are final."""

    alerts: list[Alert]
    settled: float


class AlertTracker:
    """The alerts of one run, kept up to date as its readings arrive."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._judged: dict[tuple[object, Rule], _RuleResults] = {}
        self._version: int | None = None
        self._causes = Causes()

    def at(self, at: RunAt) -> list[Alert]:
        """The alerts that had been raised by a moment, as they stood then, oldest first."""
        self.update()
        alerts = []
        for attempt in at.attempts:
            if not len(progress := at.attempt_curve(attempt=attempt)):
                continue
            step = int(progress.step[-1])
            # A mean over some of the ranks may seem to jump, but one rank's NaN is a NaN.
            whole = min(step, at.whole_step) if attempt is at.attempt else step
            found = (alert for rule in RULES for alert in self._judged[attempt.identity, rule].alerts)
            raised = [
                each for each in found if each.seen_step <= (step if each.kind == "nan_loss" else whole)
            ]
            for alert in sorted(raised, key=lambda alert: alert.step):
                if not (alert.kind == "slowdown" and _is_explained(alert, raised)):
                    alert = self._causes.added_to(alert, attempt, step)
                    alerts.append(_as_of_step(alert, step, restarted=attempt is not at.attempt))
        return alerts

    def update(self) -> None:
        run = self._run
        if self._version == run.version:
            return
        # A run whose files were rewritten has new attempts, and the results for the old ones are dropped.
        self._version, before, self._judged = run.version, self._judged, {}
        for attempt in run.attempts:
            # Ranks report late, and a rule may be part of the way to raising an alert.
            steps = attempt.progress.step
            settled = float(steps[-LOOKBACK]) if len(steps) > LOOKBACK else -math.inf
            rewritten, attempt.unjudged_from = attempt.unjudged_from, math.inf
            for rule in RULES:
                old = before.get((attempt.identity, rule), _RuleResults([], attempt.judged_until))
                if rewritten < old.settled:
                    old = _RuleResults(old.alerts, min(old.settled, attempt.judged_until))
                found = rule(run, attempt, old.settled)
                self._judged[attempt.identity, rule] = _rejudged(old, found, attempt, settled)


def _rejudged(old: _RuleResults, found: Iterator[Alert], attempt: Attempt, settled: float) -> _RuleResults:
    alerts = [alert for alert in old.alerts if alert.seen_step < old.settled]
    alerts += [alert for alert in found if alert.seen_step >= old.settled]
    alerts = [
        each if each.attempt == attempt.number else replace(each, attempt=attempt.number) for each in alerts
    ]
    for alert in sorted(alerts, key=lambda alert: -alert.step):
        if alert.end_step is None or alert.end_step >= settled:
            settled = min(settled, alert.step)
    return _RuleResults(alerts, settled)


def _is_explained(slowdown: Alert, raised: list[Alert]) -> bool:
    return any(
        cause.kind in _CAUSES_OF_SLOWDOWN
        and slowdown.step - (slowdown.seen_step - slowdown.step) <= cause.step <= slowdown.seen_step
        for cause in raised
    )


def _as_of_step(alert: Alert, step: int, restarted: bool) -> Alert:
    if alert.end_step is not None and alert.end_step <= step:
        stayed = f" It was still there at step {alert.end_step:,}, and became the usual level."
        return replace(alert, message=alert.message + stayed) if alert.lasting else alert
    if restarted:
        return replace(alert, end_step=step, lasting=False)
    message = alert.message
    if alert.full_step is not None:
        message += f" At that rate it is full in {max(alert.full_step - step, 0):,} steps."
    return replace(alert, end_step=None, message=message, lasting=False)
