"""Model FLOPs utilisation: the log's own figure, or else an estimate. docs/gpus.md has the rules."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from dmon.model import pace
from dmon.model.curve import finite_median
from dmon.model.gpu_peaks import peak_flops
from dmon.model.reading.table import Derived
from dmon.model.run_at import RunAt
from parsers.vocabulary import EVAL_WORDS

# With no unit, a number in this range is a fraction: most jobs reach 10% to 80%, and hardly any under 1%.
USUAL_FRACTIONS = (0.1, 0.8)
# Two counts of the same job's FLOPs agree within this factor.
AGREEMENT = 2.0
# The unit is judged by this many readings, so that the cost does not grow with the log.
UNIT_READINGS = 100

_OTHER_FIGURE = re.compile(
    rf"(?<![a-z])(?:{EVAL_WORDS}|infer\w*|gen\w*|rollout|ref|max|min|peak|best|target|std|flops)(?![a-z])"
)
_SAYS_PERCENT = re.compile(r"%|percent|pct")
# Composer's, Lightning's and verl's.
_FRACTIONS = re.compile(r"(?:.*/)?device/mfu|perf/mfu/\w+|.*frac.*")
# nanoGPT logs -1 times 100 until it has a figure.
_PLACEHOLDER_PERCENT = -100


@dataclass(frozen=True)
class Mfu:
    """The share of the GPUs' peak that goes into the model's own arithmetic, from 0 to 1."""

    share: float
    source: Literal["log", "estimate"]


def of_run(at: RunAt) -> Mfu | None:
    estimate = _estimate(at)
    for name in _own_names(at.metric_names):
        if (own := _own(at, name, estimate)) is not None and 0 < own <= 1:
            return Mfu(own, "log")
    return Mfu(estimate, "estimate") if estimate is not None and 0 < estimate <= 1 else None


@lru_cache(maxsize=16)
def _own_names(metric_names: tuple[str, ...]) -> list[str]:
    """The plainest name first."""
    found = (name for name in metric_names if re.search(r"(?<![a-z])mfu(?![a-z])", name.lower()))
    return sorted((name for name in found if not _OTHER_FIGURE.search(name.lower())), key=len)


def _own(at: RunAt, name: str, estimate: float | None) -> float | None:
    """The last reading as a fraction. None where its unit cannot be told."""
    values = at.curve(name).mean
    if not len(values):
        return None
    last, recent = float(values[-1]), values[-UNIT_READINGS:]
    if _SAYS_PERCENT.search(name.lower()) or _is_printed_in_percent(at, name):
        return last / 100
    if _PLACEHOLDER_PERCENT in values[:UNIT_READINGS] or (finite_median(recent.tolist()) or 0) > 1:
        return last / 100
    if _FRACTIONS.fullmatch(name):
        return last
    for share in (last / 100, last):
        if estimate and 1 / AGREEMENT < share / estimate < AGREEMENT:
            return share
    low, high = USUAL_FRACTIONS
    return last if low <= np.nanmax(recent, initial=0) <= high else None


def _is_printed_in_percent(at: RunAt, name: str) -> bool:
    """A script may print in percent what it logs as a fraction, so the readings' own file decides."""
    tables = (own for attempt in at.attempts for own in attempt.tables_by_rank(name).values())
    paths = {own[-1].path for own in tables}
    files = (log.parsed for log in at.run.all_logs)
    return any(each.path in paths and name in (each.facts.in_percent or ()) for each in files)


def _estimate(at: RunAt) -> float | None:
    """The FLOP/s of all ranks over the peaks of their GPUs."""
    procs = list(at.procs.values())
    if not procs or not all(proc.info.flops_per_token for proc in procs):
        return None
    rates = at.curve(Derived.TOKENS_PER_S)
    if not len(rates) or not (rate := rates.recent) or not (groups := pace.batch_groups(at, rates)):
        return None
    flops, peaks = 0.0, {}
    for proc in procs:
        info, track = proc.info, at.run.gpu_of_process.get(proc)
        peak = peak_flops(info.gpu_name or "", info.precision or "")
        if peak is None or (track and track.gpu.partition) or len(procs) != at.world_size:
            return None
        # Ranks may share a GPU.
        peaks[proc.host, info.gpu_uuid or proc.rank] = peak
        part = groups / len(procs) if info.flops_scope == "model" else 1
        flops += (info.flops_per_token or 0) * part
    return flops * rate / sum(peaks.values())
