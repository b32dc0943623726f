"""Alerts on the whole job's speed: it has slowed down, or it waits for data."""

from collections.abc import Iterator

import numpy as np

from dmon.health.alerts import blocks
from dmon.health.alerts.blocks import BLOCK, LASTING_READINGS
from dmon.health.results import Alert
from dmon.model import curve
from dmon.model.attempt import Attempt
from dmon.model.curve import EMPTY_CURVE, Curve
from dmon.model.pace import SAMPLES, TOKENS
from dmon.model.run import Run
from parsers import names

# A job has slowed when it runs at less than this share of its usual speed, which is the lower quartile of the
# blocks before. It has recovered when it is back above the second share.
SLOW_SHARE, RECOVERED_SHARE = 0.8, 0.9
USUAL_BLOCKS, MIN_USUAL_BLOCKS = 15, 3
BLOCKS_TO_RAISE = 3
# Where ranks log their waits, a straggler gets the time to be named as the cause first.
BLOCKS_TO_RAISE_WITH_WAITS = 9
# With very short steps, any brief pause of the host lasts a few blocks.
MIN_LASTING_S = 5.0

# The share of each step that goes to waiting for data, above which the job is stalled on its loader.
STALL_SHARE = 0.4


def slowdown(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    speed = speed_of(run, attempt, from_step)
    if len(speed) < BLOCK * (MIN_USUAL_BLOCKS + BLOCKS_TO_RAISE):
        return
    levels = blocks.medians(blocks.in_blocks(speed.mean))
    before = blocks.windows_before(levels, USUAL_BLOCKS)
    floor, usual = blocks.quantiles(before, 0.25), blocks.quantiles(before, 0.5)
    least = BLOCKS_TO_RAISE_WITH_WAITS if len(attempt.tables_by_rank(names.WAIT_S)) > 1 else BLOCKS_TO_RAISE
    clear_from = MIN_USUAL_BLOCKS
    for began in np.flatnonzero(levels < SLOW_SHARE * floor).tolist():
        seen = _block_when_lasting(speed, began, least)
        if began < clear_from or seen >= len(levels):
            continue
        if not (levels[began : seen + 1] < SLOW_SHARE * floor[began]).all():
            continue
        longest = LASTING_READINGS // BLOCK
        back = levels[seen : seen + longest + 1] >= RECOVERED_SHARE * floor[began]
        length, lasting = blocks.end_of_change(back, longest)
        slow = speed.mean[(began - 1) * BLOCK : (began + 1) * BLOCK] < SLOW_SHARE * floor[began]
        first = (began - 1) * BLOCK + blocks.change_point(slow)
        step, drop = int(speed.step[first]), 1 - np.median(levels[began : seen + 1]) / usual[began]
        message = f"Throughput fell by {drop:.0%} at step {step:,}."
        end_step = blocks.step_at(speed, None if length is None else (seen + length) * BLOCK)
        seen_step = int(speed.step[(seen + 1) * BLOCK - 1])
        yield Alert("slowdown", None, step, seen_step, end_step, message, lasting=lasting)
        # Once most of the blocks before are of the new speed, a further fall is measured from that.
        followed = began + USUAL_BLOCKS // 2 + 1
        clear_from = followed if length is None else min(seen + length, followed)


def data_stall(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    data, steps = blocks.from_step(attempt.curve(names.DATA_S), from_step), attempt.curve(names.STEP_S)
    if len(data) < BLOCK * BLOCKS_TO_RAISE or not len(steps):
        return
    # The rank that waits most is left out: if it is alone in that, it is a straggler.
    share = np.where(data.count > 1, data.mean_of_others, data.mean) / blocks.on_steps(steps, data.step).mean
    # Means, since a loader with several workers stalls only once in as many steps.
    waited = blocks.in_blocks(np.nan_to_num(np.clip(share, 0, 1))).mean(axis=1)
    for began, _, ended in blocks.stretches(waited >= STALL_SHARE, BLOCKS_TO_RAISE, BLOCKS_TO_RAISE):
        seen = _block_when_lasting(data, began, BLOCKS_TO_RAISE)
        if seen >= (len(waited) if ended is None else ended):
            continue
        step = int(data.step[began * BLOCK + int((share[began * BLOCK :] >= STALL_SHARE).argmax())])
        message = (
            f"The job has spent {waited[began : seen + 1].mean():.0%} of each step waiting for data since "
            f"step {step:,}: add loader workers, or check the file system."
        )
        end_step = blocks.step_at(data, None if ended is None else ended * BLOCK)
        yield Alert("data_stall", None, step, int(data.step[(seen + 1) * BLOCK - 1]), end_step, message)


def speed_of(run: Run, attempt: Attempt, from_step: float) -> Curve:
    """Prefers a rate to a step time, since a batch that grows makes steps longer and the job no slower."""
    for work in (TOKENS, SAMPLES):
        for name in (work.job_rate, work.own_rate, work.device_rate):
            if len(rates := attempt.curve(name)):
                return blocks.from_step(rates, from_step)
    if len(steps := blocks.from_step(attempt.curve(names.STEP_S), from_step)):
        return curve.single(steps.step, steps.time, 1 / steps.mean)
    steps = blocks.from_step(attempt.progress, from_step)
    seconds = np.diff(steps.time, prepend=np.nan)
    # Printed times are whole seconds, which is too coarse for readings that come faster than this.
    if not run.counts_steps or (seconds > 5).sum() <= len(seconds) / 2:
        return EMPTY_CURVE
    return curve.single(steps.step, steps.time, np.diff(steps.step, prepend=np.nan) / seconds)


def _block_when_lasting(readings: Curve, began: int, least: int) -> int:
    """The block at whose end a condition that began in this one has lasted long enough."""
    times = readings.time
    row = int(times.searchsorted(times[began * BLOCK] + MIN_LASTING_S)) if readings.timed else 0
    return max(began + least - 1, row // BLOCK)
