"""Alerts on the GPUs: memory that grows, memory that is nearly full, and throttling."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dmon import words
from dmon.health.alerts import blocks
from dmon.health.alerts.blocks import BLOCK
from dmon.health.findings import Alert
from dmon.model.attempt import Attempt
from dmon.model.curve import Curve
from dmon.model.reading.gpu_track import GPU_TIME, THROTTLE, TOTAL, USED, GpuTrack
from dmon.model.reading.table import Derived
from dmon.model.run import Run
from parsers import names

# A leak raises the peak of ten blocks in a row, which noise does once in 3.6 million. The allocator takes
# memory in lumps, so a slow leak shows only in longer blocks.
RISING_BLOCKS, BLOCK_SIZES = 10, (BLOCK, 10 * BLOCK, 100 * BLOCK)
# It must add this share, and go on: warm-up adds less and less.
MIN_GROWTH, MIN_LATE_SHARE = 0.01, 0.35

# Above this share of the GPU, one long batch or a fragmented heap is enough to end the job.
HIGH_SHARE = 0.95
# A GPU must be well for this many readings before its alert has passed.
READINGS_TO_CLEAR = 3
# A busy GPU is normally at its power cap, and the other reasons are no fault either.
_HARMLESS = ("power_cap", "powercap", "idle", "setting", "sync_boost")


def vram_growth(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    vram = attempt.curve(names.VRAM_BYTES)
    # For each smallest block, the size of the blocks in which memory is then seen to grow, or 0.
    growing = np.zeros(len(vram) // BLOCK, dtype=np.intp)
    for size in reversed(BLOCK_SIZES):
        if len(vram) >= size * RISING_BLOCKS:
            peaks = sliding_window_view(blocks.in_blocks(vram.high, size).max(axis=1), RISING_BLOCKS)
            rise, late = peaks[:, -1] - peaks[:, 0], peaks[:, -1] - peaks[:, RISING_BLOCKS // 2]
            leaks = (np.diff(peaks) > 0).all(axis=1) & (rise >= MIN_GROWTH * peaks[:, 0])
            leaks &= late >= MIN_LATE_SHARE * rise
            known = growing[size * RISING_BLOCKS // BLOCK - 1 :]
            known[np.repeat(leaks, size // BLOCK)[: len(known)]] = size
    for began, _, ended in blocks.stretches(growing > 0, gap=RISING_BLOCKS):
        told = (began + 1) * BLOCK - 1
        seen = vram[told - int(growing[began]) * (RISING_BLOCKS - 1) : told + 1]
        rate = (seen.high[-1] - seen.high[0]) / (seen.step[-1] - seen.step[0])
        if rate <= 0 or seen.step[-1] < from_step:
            continue
        others = (seen.mean * seen.count - seen.high) / np.maximum(seen.count - 1, 1)
        alone = seen.count[-1] > 1 and others[-1] - others[0] < (seen.high[-1] - seen.high[0]) / 2
        rank = int(seen.high_rank[-1]) if alone else None
        where = "" if rank is None else f" on {words.rank_on_host(rank, run.hosts.get(rank))}"
        message = f"VRAM{where} has grown by {rate / 2**20:.3g} MiB a step since step {seen.step[0]:,.0f}."
        total = vram_size(run, int(seen.high_rank[-1]))
        full = None if total is None else int(seen.step[-1] + (total - seen.high[-1]) / rate)
        end_step = blocks.step_at(vram, None if ended is None else ended * BLOCK)
        yield Alert(
            "vram_growth", rank, int(seen.step[0]), int(seen.step[-1]), end_step, message, full_step=full
        )


def vram_high(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    """By the driver's count where there is one, since other processes and the context take memory too."""
    alerts = []
    for track, rank, rows, steps in _tracks(run, attempt):
        with np.errstate(divide="ignore", invalid="ignore"):
            share = track.data[USED, rows] / track.data[TOTAL, rows]
        for began, _, ended in blocks.stretches(share >= HIGH_SHARE, gap=READINGS_TO_CLEAR):
            message = f"{_whose(run, track, rank)} is {share[began]:.0%} full."
            alerts.append(_alert("vram_high", rank, track, rows, steps, began, ended, message))
    vram = attempt.curve(names.VRAM_BYTES)
    if not alerts and len(vram) and (total := vram_size(run, int(np.nan_to_num(vram.high_rank[-1])))):
        for began, _, ended in blocks.stretches(vram.high >= HIGH_SHARE * total, gap=BLOCK):
            rank = int(vram.high_rank[began]) if vram.low[began] < HIGH_SHARE * total else None
            where = "" if rank is None else f" on {words.rank_on_host(rank, run.hosts.get(rank))}"
            step, message = int(vram.step[began]), f"VRAM{where} is {vram.high[began] / total:.0%} full."
            alerts.append(Alert("vram_high", rank, step, step, blocks.step_at(vram, ended), message))
    return (alert for alert in _overlaps_joined(alerts) if alert.seen_step >= from_step)


def gpu_throttle(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    for track, rank, rows, steps in _tracks(run, attempt, throttled=True):
        faults = [[each for each in reasons if not _is_harmless(each)] for reasons in track.throttles]
        codes = track.data[THROTTLE, rows].astype(np.intp)
        for began, _, ended in blocks.stretches(
            np.array(list(map(bool, faults)))[codes], gap=READINGS_TO_CLEAR
        ):
            message = f"{_whose(run, track, rank)} is throttled ({', '.join(faults[codes[began]])})."
            alert = _alert("gpu_throttle", rank, track, rows, steps, began, ended, message)
            if alert.seen_step >= from_step:
                yield alert


def vram_size(run: Run, rank: int) -> float | None:
    view = track.view(math.inf) if (track := run.gpu_of(rank)) else None
    return (view.total_bytes if view else None) or run.facts.vram_total_bytes


def _is_harmless(reason: str) -> bool:
    return any(word in reason.lower().replace(" ", "_") for word in _HARMLESS)


def _tracks(
    run: Run, attempt: Attempt, throttled: bool = False
) -> Iterator[tuple[GpuTrack, int | None, slice, Curve]]:
    """The GPUs that were ever throttled or nearly full, each with its rank and its rows in this attempt."""
    steps = attempt.curve(Derived.STEP)
    if not steps.timed:
        return
    suspects = [t for t in run.gpus if (len(t.throttles) > 1 if throttled else t.fullest >= HIGH_SHARE)]
    rank_of = {run.gpu_of(rank): rank for rank in reversed(attempt.procs)} if suspects else {}
    began = min((proc.began for proc in attempt.procs.values()), default=float(steps.time[0]))
    later = [
        proc.began for each in run.attempts if each.number > attempt.number for proc in each.procs.values()
    ]
    for track in suspects:
        if track in rank_of or not attempt.procs:
            rows = slice(track.rows_until(began - 1e-3), track.rows_until(min(later, default=math.inf)))
            yield track, rank_of.get(track), rows, steps


def _whose(run: Run, track: GpuTrack, rank: int | None) -> str:
    if rank is None:
        return f"GPU {track.index}" + (f" of {track.host}" if track.host else "")
    return f"The GPU of {words.rank_on_host(rank, run.hosts.get(rank))}"


def _alert(
    kind: str,
    rank: int | None,
    track: GpuTrack,
    rows: slice,
    steps: Curve,
    began: int,
    ended: int | None,
    text: str,
) -> Alert:
    def step_of(row: int) -> int:
        time = track.data[GPU_TIME, rows][row] + track.clock_offset
        return int(steps.step[max(int(steps.time.searchsorted(time, "right")) - 1, 0)])

    return Alert(kind, rank, step_of(began), step_of(began), None if ended is None else step_of(ended), text)


def _overlaps_joined(alerts: list[Alert]) -> list[Alert]:
    """Data-parallel GPUs fill up together, and that is one condition."""
    joined: list[Alert] = []
    for alert in sorted(alerts, key=lambda alert: alert.step):
        last = joined[-1] if joined else None
        if last is None or (last.end_step is not None and last.end_step < alert.step):
            joined.append(alert)
            continue
        ends = (last.end_step, alert.end_step)
        message = last.message if last.rank is None else f"{last.message} Others are nearly full too."
        end = None if None in ends else max(filter(None, ends), default=0)
        joined[-1] = replace(last, rank=None, end_step=end, message=message)
    return joined
