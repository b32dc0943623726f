"""Alerts on the GPUs: memory that grows, memory that is nearly full, and throttling."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dmon.health.alerts import blocks
from dmon.health.alerts.blocks import BLOCK
from dmon.health.results import Alert
from dmon.model.attempt import Attempt
from dmon.model.curve import Curve
from dmon.model.reading.gpu_track import GPU_TIME, THROTTLE, TOTAL, USED, GpuTrack
from dmon.model.run import Run
from dmon.probes.reading import HIGH_SHARE, READINGS_TO_CLEAR, throttle_faults
from parsers import names
from parsers.events import Floats

# A leak raises the peak of ten blocks in a row, which noise does once in 3.6 million. The allocator takes
# memory in lumps, so a slow leak shows only in longer blocks.
RISING_BLOCKS, BLOCK_SIZES = 10, (BLOCK, 10 * BLOCK, 100 * BLOCK)
# It must add this share, and go on: warm-up adds less and less.
MIN_GROWTH, MIN_LATE_SHARE = 0.01, 0.35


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
        detected = (began + 1) * BLOCK - 1
        seen = vram[detected - int(growing[began]) * (RISING_BLOCKS - 1) : detected + 1]
        rate = _growth_per_step(seen)
        if rate <= 0:
            continue
        others = seen.mean_of_others
        alone = seen.count[-1] > 1 and others[-1] - others[0] < (seen.high[-1] - seen.high[0]) / 2
        rank = int(seen.high_rank[-1]) if alone else None
        where = "" if rank is None else f" on {run.describe_rank(rank)}"
        message = f"VRAM{where} has grown by {rate / 2**20:.3g} MiB a step since step {seen.step[0]:,.0f}."
        total = run.vram_total_bytes(int(seen.high_rank[-1]))
        full = None if total is None else int(seen.step[-1] + (total - seen.high[-1]) / rate)
        end_step = blocks.step_at(vram, None if ended is None else ended * BLOCK)
        step, seen_step = int(seen.step[0]), int(seen.step[-1])
        yield Alert("vram_growth", rank, step, seen_step, end_step, message, full_step=full)


def _growth_per_step(vram: Curve) -> float:
    """Of the fullest GPU. If one has overtaken the others, their level before that does not count."""
    overtaken = np.flatnonzero(vram.high_rank != vram.high_rank[-1])
    first = overtaken[-1] + 1 if len(overtaken) and overtaken[-1] < len(vram) // 2 else 0
    return float((vram.high[-1] - vram.high[first]) / (vram.step[-1] - vram.step[first]))


def vram_high(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    """By the driver's count where there is one, since other processes and the context take memory too."""
    alerts = []
    ever_full = [track for track in run.gpus if track.fullest >= HIGH_SHARE]
    for track, rank, data, times in _in_attempt(run, attempt, ever_full):
        share = data[USED] / data[TOTAL]
        for began, _, ended in blocks.stretches(share >= HIGH_SHARE, gap=READINGS_TO_CLEAR):
            end = None if ended is None else times[ended]
            message = f"{_describe(run, track, rank)} is {share[began]:.0%} full."
            alerts.append(_alert("vram_high", rank, attempt.progress, times[began], end, message))
    vram = attempt.curve(names.VRAM_BYTES)
    if not alerts and len(vram) and (total := run.vram_total_bytes(int(np.nan_to_num(vram.high_rank[-1])))):
        for began, _, ended in blocks.stretches(vram.high >= HIGH_SHARE * total, gap=BLOCK):
            rank = int(vram.high_rank[began]) if vram.low[began] < HIGH_SHARE * total else None
            where = "" if rank is None else f" on {run.describe_rank(rank)}"
            step, message = int(vram.step[began]), f"VRAM{where} is {vram.high[began] / total:.0%} full."
            alerts.append(Alert("vram_high", rank, step, step, blocks.step_at(vram, ended), message))
    return iter(_overlaps_joined(alerts))


def gpu_throttle(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    ever_throttled = [track for track in run.gpus if len(track.throttles) > 1]
    for track, rank, data, times in _in_attempt(run, attempt, ever_throttled):
        faults = list(map(throttle_faults, track.throttles))
        codes = data[THROTTLE].astype(np.intp)
        throttled = np.array(list(map(bool, faults)))[codes]
        for began, _, ended in blocks.stretches(throttled, gap=READINGS_TO_CLEAR):
            end = None if ended is None else times[ended]
            message = f"{_describe(run, track, rank)} is throttled ({', '.join(faults[codes[began]])})."
            yield _alert("gpu_throttle", rank, attempt.progress, times[began], end, message)


def _in_attempt(
    run: Run, attempt: Attempt, tracks: list[GpuTrack]
) -> Iterator[tuple[GpuTrack, int | None, Floats, Floats]]:
    """Each of these GPUs that the attempt used: its rank, its readings then, and their times."""
    if not tracks or not (progress := attempt.progress).timed:
        return
    rank_of = {run.gpu_of_process.get(proc): rank for rank, proc in reversed(attempt.procs.items())}
    began = attempt.began if attempt.procs else float(progress.time[0])
    ended = min((each.began for each in run.attempts if each.number > attempt.number), default=math.inf)
    for track in tracks:
        if track in rank_of or not attempt.procs:
            data = track.data[:, track.rows_until(began - 1e-3) : track.rows_until(ended)]
            yield track, rank_of.get(track), data, data[GPU_TIME] + track.clock_offset


def _describe(run: Run, track: GpuTrack, rank: int | None) -> str:
    if rank is None:
        return f"GPU {track.gpu.index}" + (f" of {track.gpu.host}" if track.gpu.host else "")
    return f"The GPU of {run.describe_rank(rank)}"


def _alert(kind: str, rank: int | None, steps: Curve, began: float, ended: float | None, text: str) -> Alert:
    """For a condition that is known by its times. It goes by the last step before each."""

    def step_at(time: float) -> int:
        return int(steps.step[max(int(steps.time.searchsorted(time, "right")) - 1, 0)])

    return Alert(kind, rank, step_at(began), step_at(began), None if ended is None else step_at(ended), text)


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
