"""A run's speed: its throughput, its ETA and its goodput."""

import math
from dataclasses import dataclass

import numpy as np

from dmon.model import curve
from dmon.model.curve import RECENT_STEPS, Curve, finite_median
from dmon.model.reading.table import Derived, Metric
from dmon.model.run_at import RunAt
from parsers import names

# The ETA follows this many readings: enough to take in the pauses for evaluation and checkpoints.
PACE_READINGS = 500


@dataclass(frozen=True)
class RateNames:
    """The metric names under which tokens, or samples, and their rates can be logged."""

    unit: str
    count: str
    own_rate: Derived
    job_rate: str
    device_rate: str


TOKENS = RateNames(
    "tokens/s", names.TOKENS, Derived.TOKENS_PER_S, names.TOKENS_PER_S, names.TOKENS_PER_S_PER_DEVICE
)
SAMPLES = RateNames(
    "samples/s", names.SAMPLES, Derived.SAMPLES_PER_S, names.SAMPLES_PER_S, names.SAMPLES_PER_S_PER_DEVICE
)


@dataclass(frozen=True)
class Throughput:
    """A run's rate in tokens, samples or steps a second: the current figures, and their history."""

    unit: str
    job: float | None
    per_device: float | None
    # The job's rate where that is known. Otherwise the unit says that it is one device's.
    curve: Curve

    @property
    def latest(self) -> float | None:
        """The figure that goes with the unit."""
        known = self.per_device if self.job is None else self.job
        return self.curve.recent if known is None else known


def throughput(at: RunAt, work: RateNames) -> Throughput | None:
    world = at.world_size
    if len(printed := at.curve(work.job_rate)):
        job, device = _as_printed(at, work.job_rate, printed), at.curve(work.device_rate).last
        if device is None and job is not None and world:
            device = job / world
        return Throughput(work.unit, job, device, printed.scaled(1))
    if len(own := at.curve(work.own_rate)):
        rate, groups = own.recent, batch_groups(at, own)
        if groups is None or rate is None:
            return Throughput(f"{work.unit} per rank", None, None, own)
        return Throughput(work.unit, rate * groups, rate * groups / (world or groups), own.scaled(groups))
    if len(each := at.curve(work.device_rate)):
        if world and each.count.max() == world:
            return Throughput(work.unit, each.mean[-1] * world, each.last, each.scaled(world))
        return Throughput(f"{work.unit} per device", None, each.last, each)
    return None


def _as_printed(at: RunAt, name: Metric, pooled: Curve) -> float | None:
    """Where several ranks print the job's rate, the lowest one's, so that the figure is found in the log."""
    for rank in sorted(at.attempt.tables_by_rank(name)):
        own = at.rank_curve(rank, name)
        if len(own) and own.step[-1] == pooled.step[-1]:
            return own.last
    return pooled.last


def step_rate(at: RunAt) -> Throughput | None:
    """For a job that counts neither tokens nor samples."""
    durations, progress = at.curve(names.STEP_S), at.progress
    rates = curve.single(durations.step, durations.time, 1 / durations.mean)
    if not len(durations) and progress.timed and len(progress) > 2 and at.run.counts_steps:
        # Each attempt by itself, since no step is done between two.
        pairs = zip(at.attempts, at.replaced_from, strict=False)
        rates = curve.joined(
            [_steps_per_s(at.attempt_curve(attempt=each).before(limit)) for each, limit in pairs]
        )
    rates = rates[np.isfinite(rates.mean) & (rates.mean > 0)]
    return Throughput("steps/s", rates.recent, None, rates) if len(rates) else None


def _steps_per_s(progress: Curve) -> Curve:
    """Printed times are whole seconds, so fast steps are timed over several readings."""
    span = max(1, min(RECENT_STEPS, len(progress) // 4))
    late, early = progress[span:], progress[:-span]
    return curve.single(late.step, late.time, (late.step - early.step) / (late.time - early.time))


def rank_rate(recent: dict[Metric, list[float]], work: RateNames) -> float | None:
    if work.count in recent and names.STEP_S in recent:
        pairs = zip(reversed(recent[work.count]), reversed(recent[names.STEP_S]), strict=False)
        return finite_median([count / seconds for count, seconds in pairs if seconds > 0])
    return recent[work.device_rate][-1] if work.device_rate in recent else None


def batch_groups(at: RunAt, own: Curve) -> int | None:
    """The data-parallel size: how many different batches the ranks work on. None if any rank's is unknown."""
    for attempt in reversed(at.attempts):
        procs = attempt.procs.values()
        if procs and attempt.tables:
            if any(proc.info.dp_known is False or proc.start.world_size > len(procs) for proc in procs):
                return None
            return len({proc.rank if proc.info.dp_rank is None else proc.info.dp_rank for proc in procs})
    return at.world_size if own.count.max() == at.world_size else None


def seconds_per_step(at: RunAt) -> float | None:
    """The recent pace on the wall clock, pauses included."""
    progress = at.attempt_curve()[-PACE_READINGS:]
    if len(progress) > 1 and progress.timed and progress.time[-1] > progress.time[0]:
        return float((progress.time[-1] - progress.time[0]) / (progress.step[-1] - progress.step[0]))
    if at.run.counts_steps and len(durations := at.curve(names.STEP_S)):
        return durations.recent
    if at.is_latest and len(arrivals := at.run.arrivals) > 2:
        (began, first), (ended, last) = arrivals[1], arrivals[-1]
        return (ended - began) / (last - first) if last > first else None
    return None


def eta_s(at: RunAt) -> float | None:
    step, total, pace = at.step, at.total_steps, seconds_per_step(at)
    if (
        at.run.facts.step_unit == "reading"
        or step is None
        or total is None
        or pace is None
        or not 0 < pace < math.inf
    ):
        return None
    return (total - step) * pace


def steps_lost(at: RunAt) -> list[int]:
    """For each attempt, how many of its steps a later one did again."""
    lost = []
    for attempt, limit in zip(at.attempts, at.replaced_from, strict=False):
        steps = at.attempt_curve(attempt=attempt).step
        lost.append(int(steps[-1] - max(limit, steps[0]) + 1) if len(steps) and steps[-1] >= limit else 0)
    return lost


def goodput(at: RunAt, started: float | None, until: float | None) -> float | None:
    """The share of the wall time that went into steps that were kept."""
    kept_s = 0.0
    for attempt, limit in zip(at.attempts, at.replaced_from, strict=False):
        if not len(kept := at.attempt_curve(attempt=attempt).before(limit)):
            continue
        if not kept.timed:
            return None
        first = attempt.curve(names.STEP_S).until(kept.step[0], math.inf).mean
        kept_s += float(kept.time[-1] - kept.time[0] + np.nansum(first))
    if started is None or until is None or until <= started or not kept_s:
        return None
    return min(max(kept_s / (until - started), 0.0), 1.0)
